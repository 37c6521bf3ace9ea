"""Speed beside the best peers, on whatever device is present."""
