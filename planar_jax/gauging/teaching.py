"""Builds a plan on one photo, from picked shapes or automatically."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from metrology_core.errors import InputError
from planar_jax.gauging.circles import find_circles
from planar_jax.gauging.extraction.fitting import ShapeFit, fit_shape
from planar_jax.gauging.extraction.objects import get_polarities
from planar_jax.gauging.extraction.outlines import EdgeChains, detect_edge_chains
from planar_jax.gauging.extraction.tracing import trace_part_contours
from planar_jax.gauging.optics import MeasurementImage
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.polarity import resolve_polarity
from planar_jax.gauging.proposals import (
    MIN_SIGMAS_PER_TOLERANCE,
    Proposal,
    add_proposals,
    propose_dimensions,
)
from planar_jax.gauging.rims import is_on_rim
from planar_jax.gauging.tolerancing.measurements import compute_measurement
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.primitives import segment_outline
from planar_jax.geometry.shapes import Curve, Pose, Shape

_SEARCH_RANGE_PX = 3.0
_SEGMENT_TOLERANCE_PX = 0.3
_MAX_CIRCLE_DEVIATION = 0.02  # of the diameter, beyond the search range
_MIN_CIRCLE_FRACTION = 0.95  # of a contour

# A key of `MEASUREMENTS`, and the shapes to which it applies.
type MeasurementRequest = tuple[str, Sequence[ShapeFit]]


class Teacher:
    """Teaches plans on one photo, whose edges and circles are cached."""

    def __init__(self, shot: MeasurementImage, name: object = "the photo") -> None:
        self.shot = resolve_polarity(shot)
        self._photo_name = name

    @functools.cached_property
    def edges(self) -> EdgeChains:
        return detect_edge_chains(self.shot)

    @functools.cached_property
    def circles(self) -> list[ShapeFit]:
        return [fit for fit in find_circles(self.shot, self.edges) if fit.status == "ok"]

    def trace_profile(
        self, shapes: Iterable[Shape], pose: Pose, tolerance: float | None
    ) -> Profile:
        """Returns the profile of the part that has `shapes`; both are in plan coordinates.

        With no shapes, the part is the largest.
        """
        self.shot.check_status(self._photo_name)
        contours = trace_part_contours(self.shot, [shape.apply_pose(pose) for shape in shapes])
        if not contours:
            edges = self.shot.optics.body.edges
            polarity = f"{edges} " if edges in ("dark", "bright") else ""
            reason = f"the image shows no {polarity}part with a closed outline"
            hint = "Show the whole part against a plain background, in the calibrated area"
            raise InputError(self._photo_name, reason, hint)
        height_mm = self.shot.optics.body.height_mm or 0.0
        profile = Profile(contours, tolerance, traced_height_mm=height_mm)
        self._check_polarity(profile)
        return profile.apply_pose(pose.compute_inverse())

    def _check_polarity(self, profile: Profile) -> None:
        """Raises `InputError` if the part, assumed dark, may be a hole in a bright part."""
        optics = self.shot.optics
        if optics.body.edges:
            return
        body = dataclasses.replace(optics.body, edges="bright")
        shot = dataclasses.replace(self.shot, optics=dataclasses.replace(optics, body=body))
        for contour in trace_part_contours(shot):
            # The winding number is 1 for a contour that surrounds the part.
            offsets = contour - profile.contours[0][0]
            is_around = abs(np.angle(np.roll(offsets, -1) * offsets.conj()).sum()) > np.pi
            if is_around and np.abs(contour - profile.centroid).max() > 1.05 * profile.radius:
                reason = "the outermost outline is bright inside, as a part or a backlight may be"
                hint = "Give the edges as bright or dark, as the part is"
                raise InputError(self._photo_name, reason, hint)

    def add_characteristics(
        self,
        plan: Plan | None,
        requests: Sequence[MeasurementRequest],
        pose: Pose,
        tolerance: float | None = None,
    ) -> Plan:
        """Returns `plan` with more characteristics, whose nominals are measured in this photo.

        Args:
            plan: None starts a new plan.
            requests: The measurement and shapes of each new characteristic.
            pose: Maps the plan's coordinates to the part in this photo.
            tolerance: Applies to the new sizes and distances, and to a new plan's profile.
        """
        optics = self.shot.optics
        inverse_pose = pose.compute_inverse()
        proposals = [
            Proposal(measurement, [fit.shape.apply_pose(inverse_pose) for fit in fits])
            for measurement, fits in requests
        ]
        if plan is None:
            shapes = [shape for proposal in proposals for shape in proposal.shapes]
            plan = Plan(optics.unit, optics.body, self.trace_profile(shapes, pose, tolerance))
        return add_proposals(plan, proposals, tolerance, optics.pixel_size)

    def _fit_contour(self, vertices: np.ndarray, is_dark: bool, is_outer: bool) -> list[ShapeFit]:
        """Returns the circle, or else the lines and arcs, of a contour of the profile."""
        pixel_size = self.shot.optics.pixel_size
        search_range = _SEARCH_RANGE_PX * pixel_size
        curve = Curve(np.append(vertices, vertices[0]))
        points = curve.sample_points(max(round(curve.length / pixel_size), 3))[
            :: 1 if is_dark else -1
        ]
        for fit in self.circles:
            max_distance = search_range + _MAX_CIRCLE_DEVIATION * fit.shape.length / np.pi
            is_near = np.abs(fit.shape.compute_signed_distances(points)) < max_distance
            if is_near.mean() > _MIN_CIRCLE_FRACTION and curve.length > 0.8 * fit.shape.length:
                return [fit]
        for fit in self.circles if is_outer else ():
            if is_on_rim(self.shot, fit, points):
                return [fit]
        shapes = segment_outline(points, _SEGMENT_TOLERANCE_PX * pixel_size)
        fits = [fit_shape(self.shot, shape, search_range) for shape in shapes]
        return [fit for fit in fits if fit.status == "ok"]

    def first_plan(self, tolerance: float | None = None) -> Plan:
        """Returns a plan with the largest part's profile and its usual dimensions."""
        optics = self.shot.optics
        profile = self.trace_profile((), Pose(), tolerance)
        fits_by_polarity = {
            is_dark: [
                self._fit_contour(contour, is_dark, is_outer=index == 0)
                for index, contour in enumerate(profile.contours)
            ]
            for is_dark in get_polarities(optics)
        }
        is_dark, contour_fits = max(
            fits_by_polarity.items(), key=lambda item: sum(map(len, item[1]))
        )
        fits_by_shape = {fit.shape: fit for fits in contour_fits for fit in fits}
        contours = [[fit.shape for fit in fits] for fits in contour_fits]

        def is_decidable(proposal: Proposal) -> bool:
            # A short arc's radius is far less certain than its edge, which the profile checks.
            if proposal.measurement != "radius" or not tolerance:
                return True
            sigma = compute_measurement("radius", [fits_by_shape[proposal.shapes[0]]]).sigma
            return MIN_SIGMAS_PER_TOLERANCE * sigma < tolerance

        pixel_size = optics.pixel_size
        proposals = propose_dimensions(contours, profile.radius, pixel_size, is_dark)
        plan = Plan(optics.unit, optics.body, profile)
        return add_proposals(plan, list(filter(is_decidable, proposals)), tolerance, pixel_size)
