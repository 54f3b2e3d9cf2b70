"""The delegate's side of a device: the gRPC client, the embedded server, and checks on answers."""
