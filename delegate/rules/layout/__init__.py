"""Chooses the order of each tensor's axes, so that few transposes are left."""
