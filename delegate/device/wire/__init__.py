"""The gRPC protocol: generated stubs, the codec, and the mapping of errors."""
