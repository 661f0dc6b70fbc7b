"""Model files in and out. Protobuf stays in this package."""
