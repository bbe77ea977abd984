"""Checks and times `trainer` on a GPU, from a folder that needs nothing else of the project."""
