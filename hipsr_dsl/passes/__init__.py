"""Rewrites of a kernel's module, one to a file."""
