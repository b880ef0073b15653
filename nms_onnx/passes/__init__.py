"""Rewrites from one network to another, each checked against its input."""
