"""Data sources (rendered studs, user files, meshes) and the TFDS builder that caches them."""
