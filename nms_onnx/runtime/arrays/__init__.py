"""Suppression on the caller's own boxes."""
