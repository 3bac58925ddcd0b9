"""One folder or file for each kind of step. `plan` needs no torch, and `run` computes."""
