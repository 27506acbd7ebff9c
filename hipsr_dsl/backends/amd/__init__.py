"""AMD GPUs: CDNA and RDNA."""
