"""Programs that generate source code, constants and models for the project."""
