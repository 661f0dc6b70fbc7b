"""What users do with the compiler besides running a model."""
