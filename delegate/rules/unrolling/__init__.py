"""Writes out each iteration of a loop of fixed length, so that it can be quantized."""
