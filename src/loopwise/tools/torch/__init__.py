"""`from_torch`: exports a module, and holds the graph against it at other lengths."""
