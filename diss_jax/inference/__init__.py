"""Storing, running and exporting a trained model. Imports no TensorFlow."""
