"""`kdet train`: its settings, set-up, recipes and run folder."""
