"""Maps kernels onto vectors, caches and threads."""
