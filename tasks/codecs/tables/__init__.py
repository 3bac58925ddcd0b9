"""Turn a table's cells into numbers."""
