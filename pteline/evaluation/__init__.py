"""Private. Metrics, the validation ladder, its gates and the report."""
