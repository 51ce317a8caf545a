"""Machine code. This layer knows addresses, strides and dtypes, never a Tensor."""
