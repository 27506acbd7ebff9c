"""The `hipsr` command."""
