"""Linear algebra. Factorisations run in LAPACK on the host; all else is built on them in tensor ops."""
