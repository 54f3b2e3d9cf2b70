"""Cuts a model that fails on a device down to a reproducer."""
