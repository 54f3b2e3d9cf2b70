"""Ops that the session runs itself: control flow, variables and the user's own functions."""
