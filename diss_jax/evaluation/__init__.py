"""Scores keypoint predictions against labels."""
