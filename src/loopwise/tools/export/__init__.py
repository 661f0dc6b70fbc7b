"""Writes a `Program` as an object file, with a C header and an example."""
