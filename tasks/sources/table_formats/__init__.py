"""Read the cells of a table, from files as people save them."""
