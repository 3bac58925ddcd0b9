"""What image files are, and what they hold, as far as a scan needs to know."""
