"""Command handlers: each takes parsed flags, calls a job, prints and returns an exit code.

Imports are inside the handlers, so that a command loads only what it needs.
"""

from diss_jax.commands.learning import compare, evaluate, export, labels, predict, suggest, train
from diss_jax.commands.station import demo, inspect, lights, normals

__all__ = [
    "compare",
    "demo",
    "evaluate",
    "export",
    "inspect",
    "labels",
    "lights",
    "normals",
    "predict",
    "suggest",
    "train",
]
