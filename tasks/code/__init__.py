"""The user's own code: importing it, and giving it a key."""
