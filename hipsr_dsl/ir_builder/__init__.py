"""Typed values, and the rules that build ops from them."""
