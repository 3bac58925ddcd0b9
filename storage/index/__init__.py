"""What is remembered to save time. All of it can be rebuilt."""
