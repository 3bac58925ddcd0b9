"""Keys, the artifact format and the store."""
