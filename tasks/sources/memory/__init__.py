"""Data that a program already holds."""
