"""Rewrites that make a network faster and keep its results, one family to a module (docs/sizes.md)."""
