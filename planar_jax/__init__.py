"""Millimetres between any two pixels of a plane, from photos of a printed board."""
