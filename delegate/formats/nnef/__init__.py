"""Imports NNEF models, through Khronos's parser."""
