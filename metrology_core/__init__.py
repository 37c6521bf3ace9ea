"""Code that both instruments share: the training loop, file formats, errors and reports."""

__version__ = "0.1.0"
