"""Tensor's Python protocols: construction, conversion, subscripts, printing, pickling and subclasses."""
