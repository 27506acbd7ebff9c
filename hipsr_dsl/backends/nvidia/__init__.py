"""NVIDIA GPUs: a thin layer over the shared GPU back end."""
