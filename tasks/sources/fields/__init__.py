"""Sources whose rows have several fields."""
