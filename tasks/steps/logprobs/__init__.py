"""The logprobs step: a frozen language model scores each row's labelled tokens."""
