"""The first run: a small detector of our own, and the generated scenes that it was trained on."""
