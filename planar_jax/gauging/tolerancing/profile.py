"""A part's nominal contours, and the tolerance zone around them."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import scipy.spatial

from planar_jax.gauging.extraction.alignment import OutlineTemplate
from planar_jax.gauging.extraction.segmentation import CORNER_RECESSION, render_blurred_contours
from planar_jax.geometry.complex_points import convert_to_xy, dot
from planar_jax.geometry.contours import Contours
from planar_jax.geometry.shapes import Pose, Shape

PROFILE_NAME = "profile"  # of the check, among a plan's features
_MIN_LOOSENING = 1.02  # a rounded nominal makes an equal tolerance look slightly wider
_MAX_MARGIN_FACTOR = 2.0  # by which margins may widen a tolerance
_MIN_TOLERANCE_PX = 1e-6  # keeps the ratios to a tolerance finite
_MIN_OWN_NORMAL_COSINE = 0.9
_MAX_OWN_DISTANCE_PX = 1.0
_MAX_SEED_DISTANCE_PX = 4.0
_MAX_CORNER_RECESSION = 5.0  # in sigmas of the blur; a tip of 15 degrees recedes by this much


def _count_enclosing_polygons(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Returns [polygon] nesting depths, for polygons in order of decreasing area."""
    origin = polygons[0][0]
    vertices = [convert_to_xy(polygon - origin).astype(np.float32) for polygon in polygons]
    lows = np.array([polygon.min(axis=0) for polygon in vertices])
    highs = np.array([polygon.max(axis=0) for polygon in vertices])
    depths = np.zeros(len(polygons), int)
    for index, polygon in enumerate(vertices):
        point = polygon[0]
        boxes = np.flatnonzero(((lows[:index] <= point) & (point <= highs[:index])).all(axis=1))
        depths[index] = sum(
            cv2.pointPolygonTest(vertices[box], point.tolist(), False) > 0 for box in boxes
        )
    return depths


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """The nominal contours with which all of a part's edges are compared.

    Attributes:
        contours: [vertex] complex closed polygons, in any order and winding. They are stored
            largest first, with the material on their right.
        tolerance: The largest distance of an edge from its contour, to either side. None selects
            the plan's default.
        dust_size: Added material and loose specks no larger than this are ignored.
        ignore_markings: Whether edges within the material are ignored, and with them extra holes
            and the soft shadows of a lit part.
        margins: For each contour, the [vertex] bounds on its own error, as in a plan of format 1.
            They add to the tolerance in quadrature, and at most double it. A larger deviation that
            they may explain neither passes nor fails. Empty means none.
        traced_height_mm: The thickness for which the contours were traced on a photo; None for a
            drawing's, which do not depend on it.
    """

    contours: Sequence[np.ndarray]
    tolerance: float | None = None
    dust_size: float = 0.0
    ignore_markings: bool = False
    margins: Sequence[np.ndarray] = ()
    traced_height_mm: float | None = None

    def __post_init__(self) -> None:
        margins = self.margins or [np.zeros(len(contour)) for contour in self.contours]
        areas = Contours.from_polygons(self.contours).areas
        # Rounding keeps equal holes in their order.
        order = np.argsort(-np.round(np.abs(areas / np.abs(areas).max()), 4), kind="stable")
        depths = _count_enclosing_polygons([self.contours[index] for index in order])
        directions = np.where((areas[order] > 0) == (depths % 2 == 0), 1, -1)
        for name, arrays in (("contours", self.contours), ("margins", margins)):
            pairs = zip(order, directions, strict=True)
            object.__setattr__(self, name, tuple(arrays[index][::step] for index, step in pairs))

    @functools.cached_property
    def polygons(self) -> Contours:
        return Contours.from_polygons(self.contours)

    @functools.cached_property
    def centroid(self) -> complex:
        """The centroid of the area within the outer contours."""
        return complex(np.average(self.polygons.centroids, weights=self.polygons.areas.clip(0)))

    @functools.cached_property
    def radius(self) -> float:
        return float(np.abs(self.polygons.points - self.centroid).max())

    def apply_pose(self, pose: Pose) -> "Profile":
        contours = [contour * pose.rotation + pose.translation for contour in self.contours]
        return dataclasses.replace(self, contours=contours)


@dataclasses.dataclass(frozen=True, eq=False)
class ToleranceZone:
    """A profile as one camera resolves it.

    Attributes:
        template: The contours after the camera's blur, which rounds corners and shrinks holes.
        nominal: The exact contours, with a vertex at least every pixel.
        unresolved_points: [point] of `nominal`, in details that the blur erases.
        tip_recessions: [template vertex] how much further an acute tip recedes than a right angle.
        margins: [template vertex] the excess over the tolerance that `Profile.margins` explain.
    """

    template: OutlineTemplate
    nominal: Contours
    unresolved_points: np.ndarray
    tip_recessions: np.ndarray
    margins: np.ndarray


def _select_own_edges(
    nominal: Contours, margins: np.ndarray, shape: Shape, allowance: float, pixel_size: float
) -> np.ndarray:
    """Returns the [vertex] mask of the edges that move when `shape` moves by `allowance`."""
    points = nominal.points
    indices, distances, _ = nominal.project_points(shape.sample_points(32))
    seed_mask = np.zeros(len(points), bool)
    seed_mask[indices[np.abs(distances) < _MAX_SEED_DISTANCE_PX * pixel_size]] = True
    if not seed_mask.any():
        return seed_mask
    # A shape that was taught on a photo stops short of its edge's ends.
    distances = np.abs(shape.compute_signed_distances(points))
    max_distance = _MAX_OWN_DISTANCE_PX * pixel_size + np.median(distances[seed_mask])
    is_parallel = (
        np.abs(dot(shape.compute_normals(points), nominal.normals)) > _MIN_OWN_NORMAL_COSINE
    )
    own_mask = nominal.grow_runs(seed_mask, (distances < max_distance + margins) & is_parallel)
    own_mask |= seed_mask
    # The adjoining edges get longer or shorter.
    reach = allowance + 2 * pixel_size
    tree = scipy.spatial.KDTree(convert_to_xy(points[own_mask]))
    is_near = np.isfinite(tree.query(convert_to_xy(points), distance_upper_bound=reach)[0])
    return nominal.grow_runs(own_mask, is_near)


def select_wider_allowances(
    tolerance: float, allowances: Iterable[tuple[Shape, float]]
) -> tuple[tuple[Shape, float], ...]:
    """Returns the entries of `allowances` that widen the zone of `tolerance`."""
    return tuple(entry for entry in allowances if entry[1] > _MIN_LOOSENING * tolerance)


def build_tolerance_zone(
    profile: Profile,
    tolerance: float,
    allowances: Iterable[tuple[Shape, float]],
    pixel_size: float,
    blur_px: float,
) -> ToleranceZone | None:
    """Returns the zone of `profile` for a camera, or None if the camera resolves none of it.

    Args:
        profile: The nominal contours.
        tolerance: The allowed deviation of every edge.
        allowances: From `select_wider_allowances`: shapes whose own edges may deviate further.
        pixel_size, blur_px: Describe the camera.
    """
    nominal, sides = profile.polygons.subdivide(pixel_size)
    margins = np.concatenate(profile.margins)
    margins = np.maximum(margins, margins[profile.polygons.next_indices])[sides]
    tolerances = np.full(len(sides), max(tolerance, _MIN_TOLERANCE_PX * pixel_size), float)
    for shape, allowance in allowances:
        own_mask = _select_own_edges(nominal, margins, shape, allowance, pixel_size)
        tolerances = np.maximum(tolerances, allowance * own_mask)
    max_tolerances = tolerances + margins
    tolerances = np.minimum(np.hypot(tolerances, margins), _MAX_MARGIN_FACTOR * tolerances)
    blurred = render_blurred_contours(nominal, pixel_size, blur_px)
    if not (blurred.areas > 0).any():
        return None
    nearest_indices = nominal.project_points(blurred.points).indices
    template = OutlineTemplate(blurred, tolerances[nearest_indices], pixel_size)

    indices, distances, _ = blurred.project_points(nominal.points)
    blur = blur_px * pixel_size
    is_unresolved = np.abs(distances) > max_tolerances + _MAX_CORNER_RECESSION * blur
    tip_recessions = np.zeros(len(blurred.points))
    np.maximum.at(tip_recessions, indices, distances - CORNER_RECESSION * blur)
    tip_recessions = np.max(
        [tip_recessions[blurred.shift_indices(step)] for step in range(-2, 3)], axis=0
    )
    unresolved_points = nominal.points[is_unresolved]
    excesses = (max_tolerances - tolerances)[nearest_indices]
    return ToleranceZone(template, nominal, unresolved_points, tip_recessions, excesses)
