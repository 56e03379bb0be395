"""Searching a space for the lowest loss. It knows nothing of models, files or Ray."""
