"""The infer stage: a prompt in, a pooling output out."""
