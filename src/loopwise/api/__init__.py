"""What users call. These keep source and options, and import the compiler only when needed."""
