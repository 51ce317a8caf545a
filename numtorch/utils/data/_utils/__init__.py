"""The parts of a loader. `collate` is where PyTorch has it, because programs extend it there."""
