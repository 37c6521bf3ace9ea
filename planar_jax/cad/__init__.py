"""Reads the contours of one flat part from a DXF drawing."""
