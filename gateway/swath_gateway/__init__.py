"""The gateway: the front of the served pipeline."""
