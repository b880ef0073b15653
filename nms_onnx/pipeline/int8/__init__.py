"""Quantising a network, and judging the result."""
