"""The flags that describe a part's thickness and edges."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from planar_jax.gauging.optics import Body


def parse_body(args: argparse.Namespace) -> "Body":
    """Returns the part model of `--height_mm`, `--height_sigma_mm` and `--edges`."""
    from planar_jax.gauging.optics import Body

    return Body(args.height_mm, args.edges, args.height_sigma_mm)
