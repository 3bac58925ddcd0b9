"""The decontaminate step: rows that quote a benchmark are dropped."""
