"""Written by `make generated` from protos/accelerator.proto."""
