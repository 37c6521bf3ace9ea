"""Command handlers: each takes parsed flags, calls a job, prints and returns an exit code.

Imports are inside the handlers, so that a command loads only what it needs.
"""

from planar_jax.commands.calibration import board, calibrate, check, measure, rectify
from planar_jax.commands.experiments import demo, experiment
from planar_jax.commands.gauging import circles, gauge, study, teach, view

__all__ = [
    "board",
    "calibrate",
    "check",
    "circles",
    "demo",
    "experiment",
    "gauge",
    "measure",
    "rectify",
    "study",
    "teach",
    "view",
]
