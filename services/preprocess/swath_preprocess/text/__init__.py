"""Prompts from text, and from images that go with text."""
