"""Measurements of speed, memory and accuracy, which print the tables of the docs."""
