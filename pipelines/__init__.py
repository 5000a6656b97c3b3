"""Everything that touches datasets or TensorFlow. Installed as `kdet.pipelines`."""
