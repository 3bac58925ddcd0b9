"""The chat step: a conversation becomes tokens, with labels on those that a model learns."""
