"""The steps of one stage of a run, with its validation, history and checkpoints."""
