"""Accuracy on whole data sets."""
