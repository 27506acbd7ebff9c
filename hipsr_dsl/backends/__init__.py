"""From a kernel's module to a binary."""
