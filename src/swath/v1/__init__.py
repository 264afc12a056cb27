"""Code generated from `protos/swath/v1` by `make protos`."""
