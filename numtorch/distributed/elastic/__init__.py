"""What scripts and libraries import from the launcher. Jobs here have a fixed size."""
