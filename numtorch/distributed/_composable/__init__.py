"""Where PyTorch had `fully_shard` before it became public."""
