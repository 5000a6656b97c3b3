"""Networks described as Darknet describes them: a list of sections, one for each layer."""
