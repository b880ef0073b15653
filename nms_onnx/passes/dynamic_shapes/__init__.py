"""Making a network that was exported at one size or batch take any (docs/sizes.md)."""
