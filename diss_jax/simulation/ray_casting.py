"""Intersects rays with a mesh. Only the rays that can hit it are passed to Embree.

Vectors are stored by component, as [3, ray], which NumPy processes several times faster.
"""

import cv2
import numpy as np
import trimesh

from metrology_core.errors import InputError

_EMBREE_DIAGONAL = 100.0  # the mesh is scaled to this size, so that float32 suits any mesh
_CELLS_PER_SIDE = 160  # of the grid that approximates the mesh's silhouette
_MARGIN_CELLS = 0.1  # far above the rounding error of a float32 projection


def _find_covered_points(vertices: np.ndarray, faces: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the indices of the [2, point] points that a face may cover in a projection.

    The result includes every point in the bounding box of one of the [3, face] `faces` of
    [2, vertex] `vertices`.
    """
    # The outermost cells stay empty, and receive all points beyond the grid.
    lower = vertices.min(axis=1, keepdims=True)
    scale = (_CELLS_PER_SIDE - 4) / np.maximum(np.ptp(vertices, axis=1, keepdims=True), 1e-3)
    offset = 2 - lower * scale
    corners = (vertices * scale + offset).take(faces, axis=1)
    left, top = (corners.min(axis=1) - _MARGIN_CELLS).astype(np.intp)
    right, bottom = (corners.max(axis=1) + _MARGIN_CELLS).astype(np.intp) + 1

    # Integrating +1 and -1 at each box's corners counts the boxes that overlap each cell.
    side = _CELLS_PER_SIDE
    increments = np.bincount(np.append(top * side + left, bottom * side + right), minlength=side**2)
    increments -= np.bincount(np.append(top * side + right, bottom * side + left), None, side**2)
    box_counts = cv2.integral(increments.reshape(side, side).astype(np.float32))[1:, 1:]

    cells = points * scale.astype(np.float32)
    cells += offset.astype(np.float32)
    columns, rows = cells.clip(0, side - 1, out=cells).astype(np.int32)
    return np.flatnonzero((box_counts > 0).take(rows * side + columns))


class RayCaster:
    """Answers ray queries on one mesh, in the frame of a camera that looks along -z."""

    def __init__(self, mesh: trimesh.Trimesh) -> None:
        try:
            from embreex.mesh_construction import TriangleMesh
            from embreex.rtcore_scene import EmbreeScene
        except ImportError as error:
            raise InputError(
                "the stud renderer",
                "rendering needs the embreex package, which has no build for Arm Linux",
                "Render on x86-64, or train on your own files with --labels",
            ) from error
        self._vertices_mm = np.array(mesh.vertices.T, order="C")
        self._faces = np.array(mesh.faces.T, order="C")
        self._lower_mm = self._vertices_mm.min(axis=1, keepdims=True)
        self._scale = _EMBREE_DIAGONAL / np.linalg.norm(np.ptp(self._vertices_mm, axis=1))
        self._scene = EmbreeScene()
        TriangleMesh(self._scene, self._convert_points(self._vertices_mm), self._faces.T)

    def _convert_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Returns [point, 3] float32 in Embree's frame, for [3, point] mm."""
        return ((points_mm - self._lower_mm) * self._scale).astype(np.float32).T

    @staticmethod
    def _convert_directions(directions: np.ndarray) -> np.ndarray:
        """Returns [ray, 3] float32 unit vectors, for [3, ray] directions."""
        norms = np.sqrt(np.square(directions).sum(axis=0, dtype=np.float64))
        return (directions * (1 / norms)).astype(np.float32).T

    def find_first_hits(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [hit] ray and face indices for [3, ray] directions from the camera."""
        vertices_mm = self._vertices_mm
        if vertices_mm[2].max() < 0:
            projected_vertices = vertices_mm[:2] / vertices_mm[2]
            indices = _find_covered_points(projected_vertices, self._faces, rays[:2] / rays[2])
        else:  # a face that extends behind the camera has no bounded projection
            indices = np.arange(rays.shape[1])
        origins = np.broadcast_to(self._convert_points(np.zeros((3, 1))), (len(indices), 3))
        faces = self._scene.run(origins, self._convert_directions(rays.take(indices, axis=1)))
        is_hit = faces >= 0
        return indices[is_hit], faces[is_hit]

    def find_occluded(
        self, origins_mm: np.ndarray, direction: np.ndarray, query_mask: np.ndarray
    ) -> np.ndarray:
        """Returns the indices of the [3, ray] origins from which `direction` hits the mesh.

        Only the origins in the [ray] `query_mask` are tested.
        """
        perpendicular_axes = np.linalg.svd(direction[None])[2][1:]
        indices = _find_covered_points(
            perpendicular_axes @ self._vertices_mm, self._faces, perpendicular_axes @ origins_mm
        )
        indices = indices[query_mask[indices]]
        origins = self._convert_points(origins_mm.take(indices, axis=1))
        directions = np.broadcast_to(self._convert_directions(direction[:, None]), origins.shape)
        return indices[self._scene.run(origins, directions, query="OCCLUDED") >= 0]

    def get_triangles(self) -> np.ndarray:
        """Returns the faces' [3, corner, face] coordinates in mm."""
        return self._vertices_mm.take(self._faces, axis=1)
