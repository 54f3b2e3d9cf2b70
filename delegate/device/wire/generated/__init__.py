"""Written by `make stubs` from protos/accelerator.proto."""
