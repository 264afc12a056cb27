"""Results of text and image+text models."""
