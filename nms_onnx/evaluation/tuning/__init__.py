"""Choosing thresholds, a method and, where a file leaves them open, its decoding and preprocessing, by labels."""
