"""Turns a float graph into an integer one."""
