"""Rewrites of the forms that TFLite cannot hold, a module for each family of ops."""
