"""Sparse tensors in the layouts COO, CSR and CSC. Start with Note [Sparse tensors], in `tensor.py`."""
