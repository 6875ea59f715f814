"""ascend."""
