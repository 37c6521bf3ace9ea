"""Trains the detector of a multi-object model, and then each class's refinement."""
