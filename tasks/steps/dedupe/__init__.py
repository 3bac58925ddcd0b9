"""The dedupe step: one row stays of each group of near copies."""
