"""What the compiler did with a model, and where the time of a run goes."""
