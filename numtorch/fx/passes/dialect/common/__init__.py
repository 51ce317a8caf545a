"""Passes that suit any set of ops."""

from numtorch.errors import explain_missing_names as _explain_missing_names

_explain_missing_names(__name__)
