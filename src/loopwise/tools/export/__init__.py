"""Writes a `Program` as an object file for C, or as a module for JavaScript."""
