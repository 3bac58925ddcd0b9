"""The order of a loader's rows, and its place in that."""
