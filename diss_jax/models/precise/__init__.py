"""The networks of the precise method: a voting U-Net, and linear templates that refine it."""
