"""The CPU back end: tiles become fused loops over native vectors."""
