"""`quantize`: stores each layer in the format that gains most speed within a stated error."""
