"""Printed calibration boards: their patterns, detection in photos, scale and tables."""
