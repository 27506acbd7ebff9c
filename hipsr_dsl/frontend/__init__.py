"""From Python functions to `hipsr.compute`."""
