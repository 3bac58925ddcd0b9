"""The columns of a table that say something about its rows: labels, splits and totals."""
