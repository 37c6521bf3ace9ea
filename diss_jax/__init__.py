"""Stud keypoints on photometric-stereo normal maps from very few labels (DISS)."""
