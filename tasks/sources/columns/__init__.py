"""Read what a table's cells mean: numbers, dates, categories, labels and splits."""
