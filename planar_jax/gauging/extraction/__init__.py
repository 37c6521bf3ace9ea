"""Extracts geometry from an image: edge chains, the pose of a part, and shape fits."""
