"""Simulated cameras, boards and parts with known ground truth."""
