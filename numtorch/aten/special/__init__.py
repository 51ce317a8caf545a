"""Special functions, as branch-free scalar bodies."""
