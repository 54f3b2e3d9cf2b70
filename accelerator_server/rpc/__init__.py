"""The gRPC service, for any Device."""
