"""The geometry of a stud, its sheet and its shadows, as a function of one parameter vector.

The light rays that graze a solid of revolution lie in planes with a normal m. Such a plane is at
the distance H(elevation of m) from the tip, where H is the solid's support function. H is fitted
with the pose, so the stud's shape need not be known.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from diss_jax.inspection.shadow_edges import View

# Slices of the [stud, parameter] array.
BASE = slice(0, 3)
TIP = slice(3, 6)
SLOPE = slice(6, 8)  # the sheet's dz/dx and dz/dy at the base
POSE = slice(0, 8)
CURVATURE = slice(8, 11)  # the sheet's coefficients of x², xy and y²
PROFILE = slice(11, 18)  # the coefficients of H; the first is about the stud's radius
LIGHTING = slice(18, None)  # see `Lighting`
INVERSE_DISTANCE = slice(18, 19)  # of the lamps, which is 0 for distant ones

PROFILE_SIGMAS = np.array([1, 0.7, 0.3, 0.03, 0.03, 0.01, 0.01])  # of the prior, in radii
_PROFILE_FREQUENCIES = np.array([1, 1, 0, 4, 4, 8, 8])
_PROFILE_PHASES = np.pi / 2 * np.array([0, 1, 0, 0, 1, 0, 1])
_CALIPER_ANGLES = np.radians(np.linspace(-75, 75, 11))  # of m about the light's direction
CALIPER_AXES = np.column_stack([np.cos(_CALIPER_ANGLES), np.sin(_CALIPER_ANGLES)])
_MIN_SAME_LAMP_COSINE = np.cos(np.radians(5))


def normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    """Returns [..., axis] `vectors` with unit length."""
    return vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-30)[..., None]


def is_same_set(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two arrays of [light, 3] directions describe the same lamps."""
    is_same_count = len(first) == len(second)
    return is_same_count and bool(np.vecdot(first, second).min() > _MIN_SAME_LAMP_COSINE)


@dataclasses.dataclass(frozen=True)
class Lighting:
    """The lamps of all views. A shadow is one view's photo under one lamp.

    The lamps' parameters are their inverse distance, a rotation of each set of lamps, and two
    angles of each lamp. Views whose lights agree share a set, which makes their shadows a stereo
    measurement of the sheet however wrong the stated directions are.

    Attributes:
        directions: [shadow, 3] the stated directions.
        jacobian: [stud, shadow, 3, parameter] of the directions at each stud's tip.
        rotation, angles: Slices of the [stud, parameter] array.
        lamp_mask: [shadow, lamp] whether the lamp casts the shadow.
    """

    directions: np.ndarray
    jacobian: np.ndarray
    rotation: slice
    angles: slice
    lamp_mask: np.ndarray

    @classmethod
    def from_views(cls, views: Sequence[View], tips_mm: np.ndarray) -> Self:
        lamp_keys = []  # for each shadow, the first view with its set, and its light index
        for view in views:
            set_index = [is_same_set(view.lights, other.lights) for other in views].index(True)
            lamp_keys += [(set_index, index) for index in range(len(view.lights))]
        keys = np.array(lamp_keys)
        set_mask = keys[:, :1] == np.unique(keys[:, 0])  # [shadow, set]
        lamp_mask = (keys[:, None] == np.unique(keys, axis=0)).all(axis=-1)  # [shadow, lamp]

        def average_by_lamp(values: np.ndarray) -> np.ndarray:
            return lamp_mask @ ((lamp_mask / lamp_mask.sum(axis=0)).T @ values)

        directions = normalise_vectors(average_by_lamp(np.vstack([view.lights for view in views])))
        field_centres_mm = np.array([view.field_centre_mm for view in views for _ in view.lights])
        offsets_mm = average_by_lamp(field_centres_mm) - tips_mm[:, None]
        offsets_mm -= np.vecdot(offsets_mm, directions)[..., None] * directions
        rotations = np.cross(np.eye(3), directions[:, None]).mT  # [shadow, 3, rotation axis]
        tangents = np.linalg.svd(directions[:, None])[2][:, 1:].mT  # [shadow, 3, 2]
        blocks = [
            (block[:, :, None] * mask[:, None, :, None]).reshape(len(directions), 3, -1)
            for block, mask in ((rotations, set_mask), (tangents, lamp_mask))
        ]
        common = np.concatenate(blocks, axis=-1)[None].repeat(len(tips_mm), axis=0)
        first_angle = INVERSE_DISTANCE.stop + blocks[0].shape[-1]
        return cls(
            directions,
            np.concatenate([offsets_mm[..., None], common], axis=-1),
            slice(INVERSE_DISTANCE.stop, first_angle),
            slice(first_angle, first_angle + blocks[1].shape[-1]),
            lamp_mask,
        )

    def compute_directions(self, parameters: np.ndarray) -> np.ndarray:
        """Returns the fitted [stud, shadow, 3] unit vectors from the tips towards the lamps."""
        corrections = np.matvec(self.jacobian, parameters[:, None, LIGHTING])
        return normalise_vectors(self.directions + corrections)


def compute_radii(parameters: np.ndarray) -> np.ndarray:
    """Returns the [stud] radii in mm: H perpendicular to the axis."""
    return parameters[:, PROFILE] @ np.cos(_PROFILE_PHASES)


def _compute_sheet_terms(offsets_mm: np.ndarray) -> np.ndarray:
    """Returns the [..., 5] factors of `SLOPE` and `CURVATURE` at [..., 3] offsets from the base."""
    x, y = offsets_mm[..., 0], offsets_mm[..., 1]
    return np.stack([x, y, x * x, x * y, y * y], axis=-1)


def intersect_sheet(
    parameters: np.ndarray, origins_mm: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Returns where [stud, shadow, caliper, 3] lines meet each stud's sheet."""
    parameters = parameters[:, None, None]
    base_mm, slope = parameters[..., BASE], parameters[..., SLOPE]
    coefficients = parameters[..., SLOPE.start : CURVATURE.stop]
    rates = directions[..., 2] - np.vecdot(directions[..., :2], slope)
    offsets_mm = origins_mm - base_mm
    heights_mm = offsets_mm[..., 2] - np.vecdot(offsets_mm[..., :2], slope)
    for _ in range(2):  # the tangent plane first, then the curvature
        offsets_mm = offsets_mm - (heights_mm / rates)[..., None] * directions
        heights_mm = offsets_mm[..., 2] - np.vecdot(_compute_sheet_terms(offsets_mm), coefficients)
    return base_mm + offsets_mm - (heights_mm / rates)[..., None] * directions


class ShadowOutline(NamedTuple):
    """Predicted points on the end of each shadow. The leading axes are [stud, shadow, caliper]."""

    points_mm: np.ndarray  # [..., 3] on the sheet
    normals: np.ndarray  # [..., 3] m
    support_mm: np.ndarray  # [...] H
    jacobian: np.ndarray  # [..., parameter] of the plane's distance to a fixed point near it

    @classmethod
    def from_parameters(cls, parameters: np.ndarray, lighting: Lighting) -> Self:
        lights = lighting.compute_directions(parameters)
        shafts_mm = parameters[:, TIP] - parameters[:, BASE]
        axes = normalise_vectors(shafts_mm)[:, None]
        upward = normalise_vectors(axes - np.vecdot(axes, lights)[..., None] * lights)
        normals = CALIPER_AXES @ np.stack([upward, np.cross(lights, upward)], axis=-2)
        axes, lights = axes[:, None], lights[:, :, None]
        sines = np.vecdot(normals, axes).clip(-0.99, 0.99)
        cosines = np.sqrt(1 - sines**2)

        phases = np.arcsin(sines)[..., None] * _PROFILE_FREQUENCIES - _PROFILE_PHASES
        profile_terms = np.cos(phases)
        profile_mm = parameters[:, None, None, PROFILE]
        support_mm = np.vecdot(profile_terms, profile_mm)
        # The derivative of a support function is the contact point's offset along the plane.
        tangent_mm = -np.vecdot(np.sin(phases), _PROFILE_FREQUENCIES * profile_mm) / cosines
        contacts_mm = parameters[:, None, None, TIP] + support_mm[..., None] * normals
        contacts_mm += tangent_mm[..., None] * (axes - sines[..., None] * normals)
        points_mm = intersect_sheet(parameters, contacts_mm, lights)
        distances_mm = np.vecdot(contacts_mm - points_mm, lights)
        spread_mm2 = distances_mm * support_mm  # a near lamp magnifies the shadow

        jacobian = np.zeros((*sines.shape, parameters.shape[1]))
        lengths_mm = np.vecdot(shafts_mm[:, None, None], axes)
        by_base = (tangent_mm / lengths_mm)[..., None] * (normals - sines[..., None] * axes)
        jacobian[..., BASE] = by_base
        jacobian[..., TIP] = -normals - by_base
        jacobian[..., PROFILE] = -profile_terms
        jacobian[..., LIGHTING] = distances_mm[..., None] * (normals @ lighting.jacobian)
        jacobian[..., INVERSE_DISTANCE] -= spread_mm2[..., None]
        support_mm += spread_mm2 * parameters[:, None, INVERSE_DISTANCE]
        return cls(points_mm, normals, support_mm, jacobian)

    def linearise_edges(
        self, parameters: np.ndarray, plane_points_mm: np.ndarray, camera_centres_mm: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the observed edges' [...] residuals in mm, and their [..., parameter] Jacobian.

        Args:
            parameters: Those of `from_parameters`.
            plane_points_mm: [..., 3] where each edge's camera ray meets z = 0.
            camera_centres_mm: [shadow, 3].
        """
        rays = plane_points_mm - camera_centres_mm[:, None]
        points_mm = intersect_sheet(parameters, plane_points_mm, rays)
        parameters = parameters[:, None, None]
        residuals_mm = np.vecdot(self.normals, points_mm - parameters[..., TIP]) - self.support_mm
        slope = parameters[..., SLOPE]
        rates = rays[..., 2] - np.vecdot(rays[..., :2], slope)
        by_height = (np.vecdot(self.normals, rays) / rates)[..., None]
        jacobian = self.jacobian.copy()
        jacobian[..., BASE] += by_height * np.append(-slope, np.ones_like(slope[..., :1]), axis=-1)
        sheet_terms = _compute_sheet_terms(points_mm - parameters[..., BASE])
        jacobian[..., SLOPE.start : CURVATURE.stop] = by_height * sheet_terms
        return residuals_mm, jacobian
