"""What one tab shows and clicks on: a gauged photo, or the nominal part itself."""

import dataclasses
import functools
from collections.abc import Callable

import cv2
import numpy as np

from metrology_core.errors import InputError
from metrology_core.measurement import verdicts
from planar_jax.calibration.distances import EdgeBias
from planar_jax.gauging.optics import Body, MeasurementImage, Optics
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.teaching import Teacher
from planar_jax.gauging.tolerancing.profile import Profile
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.shapes import Pose
from planar_jax.plane_map import PlaneMap
from planar_jax.web.document import Document
from planar_jax.web.photos import Photo, PhotoList

_NOMINAL_LENGTH_PX = 900
_NOMINAL_MARGIN_PX = 40
_SUPERSAMPLING_FACTOR = 4
_NOMINAL_BLUR_PX = 0.8
_NOMINAL_MIN_CONTRAST = 0.08


@dataclasses.dataclass(frozen=True)
class Scene:
    """One view of a document.

    Attributes:
        photo: None for the nominal part, or if there is nothing to show.
        optics: Maps the plane to the scene's pixels; None if nothing can be measured.
        get_teacher: Returns the edges of the scene's image, which are detected on demand.
        results: For each part and other object in the photo.
        part_index: The index in `results` of the part whose features are shown.
        error: Why the photo cannot be measured.
    """

    document: Document
    photo: Photo | None = None
    optics: Optics | None = None
    get_teacher: Callable[[], Teacher] | None = None
    results: tuple[InspectionResult, ...] = ()
    part_index: int = 0
    error: InputError | None = None

    @property
    def is_nominal(self) -> bool:
        return bool(self.optics and not self.photo)

    @property
    def result(self) -> InspectionResult | None:
        return self.results[self.part_index] if self.results else None

    @property
    def pose(self) -> Pose | None:
        """Maps the plan's coordinates to the plane of `part_optics`; None if there is no part."""
        return Pose() if self.is_nominal else self.result.pose if self.result else None

    @property
    def part_optics(self) -> Optics:
        """`optics`, which is reflected if the part lies turned over."""
        return (self.result and self.result.optics) or self.require_optics()

    def require_optics(self) -> Optics:
        if not self.optics:
            raise self.error or InputError("The page", "no photo is open", "Open one")
        return self.optics

    def require_teacher(self) -> Teacher:
        self.require_optics()
        assert self.get_teacher
        return self.get_teacher()


@functools.lru_cache(2)
def _build_nominal_optics(profile: Profile, unit: str, is_dark: bool) -> Optics:
    """Returns a distortion-free camera that shows the whole of `profile`."""
    vertices = convert_to_xy(profile.polygons.points)
    extent = np.ptp(vertices, axis=0)
    pixel_size = extent.max() / _NOMINAL_LENGTH_PX
    width, height = (extent / pixel_size + 2 * _NOMINAL_MARGIN_PX).astype(int).tolist()
    camera = PlaneMap.create_identity((width, height))
    grid_points = (camera.grid_points_mm - _NOMINAL_MARGIN_PX) * pixel_size + vertices.min(axis=0)
    camera = dataclasses.replace(camera, grid_points_mm=grid_points)
    return Optics(camera, unit, Body(0, "dark" if is_dark else "bright"), EdgeBias(), 0.0)


@functools.lru_cache(2)
def _render_nominal_part(profile: Profile, unit: str, is_dark: bool) -> Teacher:
    """Returns the edges of an ideal photo, so that clicks snap as they do on a real one."""
    optics = _build_nominal_optics(profile, unit, is_dark)
    assert optics.camera.image_size
    width, height = optics.camera.image_size
    polygons = [
        np.floor(_SUPERSAMPLING_FACTOR * (convert_to_xy(optics.project_points(contour)) + 0.5))
        for contour in profile.contours
    ]
    mask = np.zeros((_SUPERSAMPLING_FACTOR * height, _SUPERSAMPLING_FACTOR * width), np.uint8)
    cv2.fillPoly(mask, [polygon.astype(np.int32) for polygon in polygons], (255,))
    coverage = cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA) / np.float32(255)
    blurred = cv2.GaussianBlur(coverage, (0, 0), _NOMINAL_BLUR_PX)
    image = 0.1 + 0.8 * (1 - blurred if is_dark else blurred)
    return Teacher(MeasurementImage(image, optics, _NOMINAL_MIN_CONTRAST), "The nominal part")


def _build_nominal_scene(document: Document, plan: Plan) -> Scene:
    arguments = plan.profile, plan.unit, plan.is_material_dark
    get_teacher = functools.partial(_render_nominal_part, *arguments)
    return Scene(document, None, _build_nominal_optics(*arguments), get_teacher)


def _find_worst_part(results: tuple[InspectionResult, ...]) -> int:
    """Returns the index of the first measured part with the worst verdict, or else 0."""
    verdicts_by_index = {index: part.verdict for index, part in enumerate(results) if part.pose}
    worst_verdict = verdicts.get_worst_verdict(verdicts_by_index.values())
    return next((i for i, verdict in verdicts_by_index.items() if verdict == worst_verdict), 0)


def build_scene(
    document: Document, photos: PhotoList, photo: Photo | None, part_index: int | None
) -> Scene:
    """Returns the scene of `photo`, or of the nominal part. By default the worst part is shown."""
    if not photo:
        return _build_nominal_scene(document, document.plan) if document.plan else Scene(document)
    gauged = photos.get_results(photo, document)
    photos.record_summary(photo, document, gauged.summary)
    if not gauged.shot:
        return Scene(document, photo, error=gauged.error)
    if part_index is None or not 0 <= part_index < len(gauged.results):
        part_index = _find_worst_part(gauged.results)
    get_teacher = functools.partial(photos.get_teacher, photo, document.body)
    return Scene(document, photo, gauged.shot.optics, get_teacher, gauged.results, part_index)
