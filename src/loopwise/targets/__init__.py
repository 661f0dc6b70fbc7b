"""All that differs between machines."""
