"""Devices that are ONNX Runtime with one of its execution providers."""
