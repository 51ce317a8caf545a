"""Views and copies."""
