"""The steps on sounds."""
