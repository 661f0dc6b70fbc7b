"""Loads and runs compiled code. It imports no part of the compiler."""
