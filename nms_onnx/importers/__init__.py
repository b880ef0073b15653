"""Importing any detector file as one `ImportedDetector`."""
