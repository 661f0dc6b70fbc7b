"""Runs a rewritten or streamed model beside its original."""
