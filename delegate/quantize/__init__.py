"""Quantizes a float network: calibration, the choice of ranges and types, and mixed precision."""
