"""Read the cells of a table from a file of any format."""
