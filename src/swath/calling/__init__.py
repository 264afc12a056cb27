"""The caller's end of gRPC. `swath.serving` is the other."""
