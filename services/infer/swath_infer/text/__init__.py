"""Text and image+text models in the format of Hugging Face transformers."""
