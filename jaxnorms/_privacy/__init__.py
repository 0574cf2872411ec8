"""Per-example clipping, as in DP-SGD."""
