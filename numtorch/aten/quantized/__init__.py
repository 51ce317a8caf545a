"""Products with weights that were packed, and perhaps quantised, once."""
