"""Emitting nodes, one module for each stage: image input, reading, decoding, filtering, suppression, layouts."""
