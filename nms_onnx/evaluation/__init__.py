"""Measuring models: speed and COCO accuracy."""
