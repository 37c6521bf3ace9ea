"""Builds a plan from a drawing, with no photo."""

import itertools
import math

import numpy as np

from planar_jax.cad.loops import COINCIDENCE_MM
from planar_jax.cad.reading import Drawing
from planar_jax.gauging.optics import Body
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.proposals import (
    MIN_SIGMAS_PER_TOLERANCE,
    Proposal,
    add_proposals,
    generate_shape_name,
    propose_dimensions,
)
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.primitives import merge_pieces
from planar_jax.geometry.shapes import Shape

_RESOLUTION_MM = 0.01
_MAX_SPARE_SHAPES = 300
_MIN_SPARE_LENGTH_PX = 10
_MAX_SAGITTA_FRACTION = 1 / 3  # of the tolerance
_ASSUMED_PART_LENGTH_PX = 600
_ASSUMED_PIXEL_SIZE_MM = 0.1
_MIN_TOLERANCE_PX = 1.5
# A typical camera, for predicting which short edges can be measured.
_CORNER_PX = 4.0
_WALL_SLOPE = 0.25
_MIN_EDGE_LENGTH_PX = 16.0
_NOISE_DENSITY_PX = 0.085  # the sigma of an edge's mean position, times the root of its length


def _is_measurable(proposal: Proposal, tolerance: float, pixel_size: float, height: float) -> bool:
    """Returns whether enough of each edge lies between its corners to decide on `tolerance`."""
    wall_width = _WALL_SLOPE * height
    if min(s.length for s in proposal.shapes) < _MIN_EDGE_LENGTH_PX * pixel_size + wall_width:
        return False
    if proposal.measurement != "radius":
        return True
    arc = proposal.shapes[0].trim_ends(_CORNER_PX * pixel_size + wall_width)
    half_angle = arc.length * abs(arc.curvature) / 2
    # The radius is the coefficient of 1 - cos(angle), whose RMS about its mean is the divisor.
    mean_sigma = _NOISE_DENSITY_PX * pixel_size / math.sqrt(arc.length / pixel_size)
    return MIN_SIGMAS_PER_TOLERANCE * mean_sigma / (half_angle**2 / math.sqrt(45)) < tolerance


def build_drawing_plan(
    drawing: Drawing, body: Body, tolerance: float, pixel_size: float | None = None
) -> Plan:
    """Returns a plan with the drawing's profile and usual dimensions, and its edges named.

    Args:
        drawing: The part.
        body: Its thickness and polarity.
        tolerance: For the profile, and for each size and distance, in mm to either side.
        pixel_size: In mm, to leave out dimensions that the camera cannot resolve. By default it is
            a typical one for the part and the tolerance.
    """
    pixel_size = pixel_size or min(
        tolerance / _MIN_TOLERANCE_PX,
        max(_ASSUMED_PIXEL_SIZE_MM, max(drawing.size_mm) / _ASSUMED_PART_LENGTH_PX),
    )
    profile = Profile([contour.vertices for contour in drawing.contours], tolerance)
    step = 1 if body.is_dark else -1
    contours = [
        merge_pieces(
            [piece[::step] for piece in contour.pieces[::step]],
            COINCIDENCE_MM,
            _MAX_SAGITTA_FRACTION * tolerance,
        )
        for contour in drawing.contours
    ]
    proposals = [
        proposal
        for proposal in propose_dimensions(contours, profile.radius, pixel_size, body.is_dark)
        if _is_measurable(proposal, tolerance, pixel_size, body.height_mm or 0)
    ]

    # Edges that no proposal uses are named too, for the user's own callouts.
    used_ids = {id(shape) for proposal in proposals for shape in proposal.shapes}
    edges = list(itertools.chain(*contours))
    lengths = np.sort([shape.length for shape in edges])
    min_length = max(_MIN_SPARE_LENGTH_PX * pixel_size, lengths[:-_MAX_SPARE_SHAPES].max(initial=0))
    shapes: dict[str, Shape] = {}
    for shape in edges:
        if id(shape) in used_ids or shape.length > min_length:
            shapes[generate_shape_name(shape, shapes)] = shape
    return add_proposals(Plan("mm", body, profile, shapes), proposals, tolerance, _RESOLUTION_MM)
