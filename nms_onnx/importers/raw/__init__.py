"""What a detector's raw outputs mean: the description, its presets, and fitting one to a model."""
