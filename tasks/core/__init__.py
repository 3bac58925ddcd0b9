"""The types that all else is built on. See docs/architecture.md."""
