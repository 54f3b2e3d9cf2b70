"""Turns any model into a standard TFLite file."""
