"""The decorators that define ops."""
