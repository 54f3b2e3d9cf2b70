"""Learns a profile from a device's answers."""
