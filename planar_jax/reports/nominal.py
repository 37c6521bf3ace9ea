"""Draws a plan's nominal part with the names of its shapes."""

from pathlib import Path

import cv2
import numpy as np

from metrology_core.reporting.drawing import Annotation, save_overlay
from planar_jax.gauging.plans import Plan
from planar_jax.geometry.complex_points import convert_to_xy

_PART_LENGTH_PX = 1500
_MARGIN_PX = 120
_PART_LEVEL = 90
_POLYLINE_VERTICES = 200
_LABEL_OFFSET_PX = 16
_SUBPIXEL_BITS = 4


def save_nominal_picture(path: Path, plan: Plan, heading: str) -> None:
    """Writes the picture. If there are too many names to show, the longest shapes get theirs."""
    vertices = convert_to_xy(np.concatenate(plan.profile.contours))
    low, extent = vertices.min(axis=0), np.ptp(vertices, axis=0)
    scale = _PART_LENGTH_PX / extent.max()

    def project_points(points: np.ndarray) -> np.ndarray:
        return (convert_to_xy(points) - low) * scale + _MARGIN_PX

    width, height = (extent * scale + 2 * _MARGIN_PX).astype(int)
    image = np.full((height, width), 255, np.uint8)
    polygons = [
        np.rint(project_points(contour) * 2**_SUBPIXEL_BITS).astype(np.int32)
        for contour in plan.profile.contours
    ]
    cv2.fillPoly(image, polygons, (_PART_LEVEL,), cv2.LINE_AA, _SUBPIXEL_BITS)
    annotations = []
    for name, shape in sorted(plan.shapes.items(), key=lambda item: item[1].length):
        points = shape.sample_points(_POLYLINE_VERTICES)
        midpoint = shape.sample_points(1)
        anchor = midpoint + _LABEL_OFFSET_PX / scale * shape.compute_normals(midpoint)
        ends = project_points(points[: 0 if shape.is_closed else None][:: _POLYLINE_VERTICES - 1])
        annotations.append(
            Annotation([project_points(points)], ends, project_points(anchor)[0], name, "")
        )
    save_overlay(path, image / np.float32(255), annotations, heading)
