"""What is written to disk: artifacts, manifests and records. See docs/format.md."""
