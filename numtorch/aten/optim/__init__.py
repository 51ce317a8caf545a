"""What optimizers call."""
