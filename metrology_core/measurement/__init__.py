"""Rules that apply to every measured value."""
