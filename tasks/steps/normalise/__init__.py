"""The normalise step: given or fitted statistics are taken out."""
