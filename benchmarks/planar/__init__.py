"""Accuracy and speed of planar measurement, beside OpenCV and mrcal."""
