"""Reads ONNX files. Only this package imports `onnx`."""
