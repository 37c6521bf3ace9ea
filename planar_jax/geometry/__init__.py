"""Plane geometry with no image in it: complex points, rigid poses and fitted shapes."""
