"""What the user asks for: a pipeline, its file, and the options of a run."""
