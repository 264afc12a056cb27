"""Serving through NVIDIA's Triton Inference Server."""
