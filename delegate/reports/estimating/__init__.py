"""Cycles, time and memory by node."""
