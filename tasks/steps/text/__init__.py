"""The steps that use a tokenizer."""
