"""The precise method: a voting network with self-training, refined by linear templates."""
