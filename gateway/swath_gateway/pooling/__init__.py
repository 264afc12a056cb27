"""vLLM's `POST /pooling`, translated to and from the pipeline."""
