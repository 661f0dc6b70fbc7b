"""In-place updates, the order of kernels, and the arena."""
