"""Stud inspection: from a station's photos to each stud's position, tilt and verdict."""
