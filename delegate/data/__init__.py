"""Samples and their labels, from arrays, images and folders."""
