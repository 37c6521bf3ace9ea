"""Measures the apparent size of a board's dots, which gamma and overexposure change."""

import numpy as np
import scipy.spatial

from planar_jax import edges
from planar_jax.boards.patterns import DotSize, GridPoints
from planar_jax.geometry.complex_points import convert_to_complex

_MAX_SAMPLED_DOTS = 200
_MIN_EDGE_COUNT = 12


def measure_dot_size(image: np.ndarray, grid: GridPoints) -> DotSize | None:
    """Returns the median size of the dots in a [height, width] grey image, or None.

    It is measured towards each dot's nearest neighbour, so that perspective cancels.
    """
    if max(image.shape) > edges.MAX_SIDE_PX:
        return None
    pixels = grid.pixels[:: len(grid) // _MAX_SAMPLED_DOTS + 1]
    neighbours = grid.pixels[scipy.spatial.KDTree(grid.pixels).query(pixels, [2])[1][:, 0]]
    centres = convert_to_complex(np.vstack([pixels, neighbours]))
    steps = np.roll(centres, len(pixels)) - centres
    brightness = edges.normalise_brightness(image)
    search_range_px = max(np.median(np.abs(steps)) / 4, 2)
    dark_dots, bright_dots = (
        edges.find_edges(brightness, centres + steps / 4, sign * np.sign(steps), search_range_px)
        for sign in (1, -1)
    )
    # Each dot's centre is compared with the point midway to its neighbour.
    columns, rows = np.rint([pixels, (pixels + neighbours) / 2]).astype(int).T
    centre_level, gap_level = np.median(brightness[rows, columns], axis=0)
    dot_edges, sign = (dark_dots, 1) if centre_level < gap_level else (bright_dots, -1)
    mask = dot_edges.contrast > abs(gap_level - centre_level) / 4
    if mask.sum() < _MIN_EDGE_COUNT:
        return None
    radii = ((dot_edges.pixels - centres) / steps).real
    blurs = dot_edges.blur_px / np.abs(steps)
    return DotSize(sign * float(np.median(radii[mask])), float(np.median(blurs[mask])))
