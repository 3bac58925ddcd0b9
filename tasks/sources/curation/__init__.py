"""Give rows more columns, choose among them by those, and keep the rest as metadata."""
