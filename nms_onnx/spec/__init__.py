"""What users state and store: heads, settings, class names and the record."""
