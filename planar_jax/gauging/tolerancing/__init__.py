"""Measurements of fitted shapes, and their limits and verdicts."""
