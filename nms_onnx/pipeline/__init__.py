"""One function for each command that writes or checks a model."""
