"""Swath: a scene in, a map out."""
