"""A source's files, and what their names say."""
