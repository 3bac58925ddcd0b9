"""The recorded answers of external steps, which are paid for and cannot be made again."""
