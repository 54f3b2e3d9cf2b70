"""The Device protocol, its wire form, and the gRPC client."""
