"""What a run has to compute. With built-in steps it needs neither torch nor Prefect."""
