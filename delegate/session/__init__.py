"""Delegate and Session: the objects that applications use."""
