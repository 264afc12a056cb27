"""The preprocess stage: a request in, a plan and prompts out."""
