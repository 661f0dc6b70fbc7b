"""Decides which variant of a model to compile, and when."""
