"""Find what is wrong with a dataset from its stored columns, and show it on a page."""
