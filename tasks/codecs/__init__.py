"""Turn raw samples into values: one codec for each kind of field."""
