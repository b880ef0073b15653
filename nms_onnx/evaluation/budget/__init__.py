"""`tune --faster` and `--ms`: choosing the most accurate model for a time budget (docs/budget.md)."""
