"""What a plan takes from the dataset's previous version: its rows' splits and exclusions."""
