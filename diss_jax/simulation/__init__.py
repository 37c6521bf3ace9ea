"""Synthetic stud images: meshes, random scenes and the renderer."""
