"""One camera of a station: finds the studs in its capture, and matches them to their nominals."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize

from diss_jax.geometry import Region, is_inside
from diss_jax.inference.appearance import Appearance, Comparison
from diss_jax.inference.model import AnyModel, DetectedObject, Model, MultiObjectModel
from diss_jax.inspection.results import StudSpecification
from diss_jax.inspection.stud_fit import StudFit
from diss_jax.inspection.stud_model import is_same_set
from diss_jax.photometry.stereo import SolvedCapture, Stereo
from metrology_core.errors import InputError
from metrology_core.images import read_header
from planar_jax.calibration.world_camera import WorldCamera
from planar_jax.plane_map import make_grid

# These three are in stud lengths.
_MATCH_RADIUS = 0.5
_REGION_SIDE = 1.7
_MOTION_MARGIN = 0.25  # around the axis
_UNFAMILIAR_SIGMA_PX = 0.5  # the model gives none, and such a stud can only fail or be undecided
_SIGMA_PER_BLUR = 0.3  # blur that the model has not seen shifts its keypoints

_log = logging.getLogger(__name__)


class Detection(NamedTuple):
    """One stud in one capture."""

    status: str
    points_px: np.ndarray = np.full((2, 2), np.nan)  # base and tip
    sigma_px: np.ndarray = np.full(2, np.nan)
    class_name: str = ""
    anomalies_px: np.ndarray = np.zeros((0, 2))  # where it is unfamiliar, the most evident first

    @property
    def has_points(self) -> bool:
        return self.status in ("ok", "unfamiliar") and bool(np.isfinite(self.points_px).all())


@dataclasses.dataclass(frozen=True)
class Observation:
    """What one camera saw of one part.

    Attributes:
        status: `ok`, or the reason why the capture cannot be used.
        note: Details of the status, or of its detections' status `motion`.
        capture: The photos and their normals, if they could be read.
        detections: By stud name, for the studs in this camera's calibrated area.
        extra_detections: The studs that match no nominal.
    """

    status: str
    note: str = ""
    capture: SolvedCapture | None = None
    detections: Mapping[str, Detection] = dataclasses.field(default_factory=dict)
    extra_detections: Sequence[Detection] = ()


def _get_first_failure(statuses: Sequence[str]) -> str:
    return next((status for status in statuses if status != "ok"), "ok")


@dataclasses.dataclass(frozen=True)
class StationCamera:
    """One camera, with its model and lights.

    Attributes:
        name: The name of its table in the stations file, and of its captures' directories.
        stereo: The photometric stereo settings, with this camera's lights.
        keypoint_names: The model's keypoints at a stud's base and tip.
        studs: The station's studs.
        foreign_studs: Other stations' studs, which are not extra if this camera sees them.
        is_primary: Whether the studs' regions are in this camera's pixels.
    """

    name: str
    model: AnyModel
    stereo: Stereo
    world_camera: WorldCamera
    keypoint_names: Sequence[str]
    studs: Mapping[str, StudSpecification]
    foreign_studs: Sequence[StudSpecification] = ()
    is_primary: bool = True

    @functools.cached_property
    def world_lights(self) -> np.ndarray:
        """[light, 3] unit vectors towards the lights, in the world frame."""
        return self.stereo.lights @ self.world_camera.world_from_camera.T

    @property
    def field_corners_mm(self) -> np.ndarray:
        """The [4] complex world positions of the corners of the calibration's map."""
        plane_map = self.world_camera.plane_map
        pixels = make_grid(plane_map.low_px, plane_map.high_px, (2, 2)).reshape(-1, 2)
        return self.locate_pixels(pixels, np.zeros(1))[0]

    def _project_studs(self, studs: Sequence[StudSpecification]) -> np.ndarray:
        """Returns the [stud, 2, 2] pixels of the expected bases and tips."""
        points_mm = np.reshape([stud.expected_points_mm for stud in studs], (-1, 3))
        return self.world_camera.project_points(points_mm).reshape(-1, 2, 2)

    def _is_calibrated(self, pixels: np.ndarray) -> bool:
        return bool(self.world_camera.plane_map.is_in_valid_region(pixels).all())

    @functools.cached_property
    def expected_points_px(self) -> dict[str, np.ndarray]:
        """The [2, 2] expected base and tip of each stud that this camera can measure."""
        points_px = self._project_studs(list(self.studs.values()))
        return {
            name: pixels
            for (name, stud), pixels in zip(self.studs.items(), points_px, strict=True)
            if self._is_calibrated(pixels) or (self.is_primary and stud.region)
        }

    @property
    def searches_whole_frame(self) -> bool:
        """Whether the camera finds extra studs outside the regions of the expected ones."""
        if isinstance(self.model, MultiObjectModel):
            return True
        has_regions = any(stud.region for stud in self.studs.values())
        return self.model.network.can_detect and not has_regions

    def locate_pixels(self, pixels: np.ndarray, heights_mm: np.ndarray) -> np.ndarray:
        """Returns the [height, point] complex world positions of [point, 2] pixels' rays."""
        centre_mm = self.world_camera.centre_mm
        rays_mm = (self.world_camera.unproject_pixels(pixels) - centre_mm) @ [1, 1j, 0]
        return complex(*centre_mm[:2]) + np.outer(1 - heights_mm / centre_mm[2], rays_mm)

    @functools.cached_property
    def appearances(self) -> Mapping[str, Appearance]:
        """The model's appearance of each class, which holds only under its training lights."""
        model = self.model
        if not isinstance(model, MultiObjectModel) or not model.stereo:
            return {}
        return model.appearances if is_same_set(model.stereo.lights, self.stereo.lights) else {}

    def _convert_object(self, detected: DetectedObject, photos: np.ndarray) -> Detection:
        indices = [detected.keypoints.index(name) for name in self.keypoint_names]
        anomalies_px, excess_blur_px = Comparison()
        if appearance := self.appearances.get(detected.class_name):
            axis_px = detected.estimated_points_px[[0, -1]]
            anomalies_px, excess_blur_px = appearance.compare_object(photos, axis_px)
        sigma_px = np.nan_to_num(detected.sigma_px[indices], nan=_UNFAMILIAR_SIGMA_PX)
        return Detection(
            _get_first_failure([detected.status[index] for index in indices]),
            detected.estimated_points_px[indices],
            np.hypot(sigma_px, _SIGMA_PER_BLUR * excess_blur_px),
            detected.class_name,
            anomalies_px,
        )

    def _match_detections(
        self, detections: Sequence[Detection]
    ) -> tuple[dict[str, Detection], list[Detection]]:
        """Returns the detection of each stud in view, and those that match no stud."""
        studs = [*self.studs.values(), *self.foreign_studs]
        bases_mm = np.reshape([stud.expected_base_mm for stud in studs], (-1, 3))
        bases_px = np.reshape([detection.points_px[0] for detection in detections], (-1, 2))
        offsets_mm = self.locate_pixels(bases_px, bases_mm[:, 2]) - bases_mm @ [[1], [1j], [0]]
        radii_mm = np.reshape([_MATCH_RADIUS * stud.length_mm for stud in studs], (-1, 1))
        costs = np.minimum(np.abs(offsets_mm) / radii_mm, 1)
        matches = {
            stud_index: detection_index
            for stud_index, detection_index in zip(
                *scipy.optimize.linear_sum_assignment(costs), strict=True
            )
            if costs[stud_index, detection_index] < 1
        }
        by_name = {
            name: detections[matches[index]] if index in matches else Detection("no_object")
            for index, name in enumerate(self.studs)
            if name in self.expected_points_px
        }
        unmatched_indices = sorted(set(range(len(detections))) - set(matches.values()))
        return by_name, [detections[index] for index in unmatched_indices]

    def _search_frame(self, model: MultiObjectModel, capture: SolvedCapture) -> Observation:
        prediction = model.predict_objects(capture.surface.image, "normals")
        if prediction.status not in ("ok", "no_object"):
            return Observation(prediction.status, capture=capture)
        detections = [
            self._convert_object(detected, capture.photos)
            for detected in prediction.objects
            if set(self.keypoint_names) <= set(detected.keypoints)
        ]
        by_name, unmatched = self._match_detections(detections)
        # What is cut off by the frame's edge lies outside the inspected area, and is often no stud.
        image_size = np.array(capture.photos.shape[:0:-1])
        extra_detections = [
            item for item in unmatched if is_inside(item.points_px, image_size).all()
        ]
        return Observation("ok", "", capture, by_name, extra_detections)

    def _build_region(self, stud: StudSpecification, frame: Region) -> Region | None:
        """Returns the stud's region in this camera, or None if it is outside `frame`."""
        if stud.region and self.is_primary:
            return stud.region
        (points_px,) = self._project_studs([stud])
        side_px = _REGION_SIDE * stud.length_mm / self.world_camera.plane_map.pixel_size_mm
        origin_px = np.nan_to_num(points_px.mean(axis=0) - side_px / 2, nan=-side_px)
        low_px, high_px = np.clip([origin_px, origin_px + side_px], 0, frame.size).astype(int)
        size_px = high_px - low_px
        return Region("", *low_px.tolist(), *size_px.tolist()) if size_px.all() else None

    def _predict_region(self, model: Model, normal_map: np.ndarray, region: Region) -> Detection:
        prediction = model.predict(normal_map, region, "normals")
        indices = [model.keypoints.index(name) for name in self.keypoint_names]
        status = _get_first_failure([prediction.status[index] for index in indices])
        return Detection(status, prediction.points_px[indices], prediction.sigma_px[indices])

    def _search_regions(self, model: Model, capture: SolvedCapture) -> Observation:
        """Runs a single-object model on each stud's region, and then on the rest of the frame."""
        normal_map = capture.surface.image
        frame = Region.from_image(normal_map)
        detections = {
            name: self._predict_region(model, normal_map, region)
            for name in self.expected_points_px
            if (region := self._build_region(self.studs[name], frame))
        }
        if not self.searches_whole_frame:
            return Observation("ok", "", capture, detections)
        sheet_colour = np.median(normal_map[::4, ::4], axis=(0, 1))
        for stud in (*self.studs.values(), *self.foreign_studs):
            if region := self._build_region(stud, frame):
                region.crop(normal_map)[:] = sheet_colour
        remainder = self._predict_region(model, normal_map, frame)
        is_extra = remainder.status in ("ok", "several_objects")
        return Observation("ok", "", capture, detections, [remainder] if is_extra else [])

    def _read_capture(self, photo_paths: Sequence[Path]) -> SolvedCapture:
        image_size, orientation = read_header(photo_paths[0])
        if orientation != 1:
            reason = f"the photo has EXIF rotation {orientation}, which a calibration ignores"
            raise InputError(photo_paths[0], reason, "Switch rotation off in the camera")
        camera = self.world_camera
        camera.calibration.check_size(image_size, photo_paths[0], camera.name)
        return self.stereo.read_capture(photo_paths)

    def _check_detection(self, detection: Detection) -> Detection:
        """Returns `detection`, with another status if it is outside the calibrated area."""
        if detection.has_points and not self._is_calibrated(detection.points_px):
            return detection._replace(status="outside_calibrated_area")
        return detection

    def check_surface(self, detection: Detection, fit: StudFit) -> Detection:
        """Returns `detection` as `unfamiliar` if the photos or the shadows show an anomaly.

        Spatter on the sheet behind a stud looks like spatter on its side, but the shadows differ.
        """
        camera = self.world_camera
        anomalies_px = [
            pixel
            for pixel in detection.anomalies_px
            if not fit.spatter.is_background(
                camera.centre_mm, *camera.unproject_pixels(pixel[None])
            )
        ]
        if fit.spatter_mm is not None:
            anomalies_px.append(camera.project_points(fit.spatter_mm[None])[0])
        status = "unfamiliar" if anomalies_px and detection.status == "ok" else detection.status
        return detection._replace(status=status, anomalies_px=np.reshape(anomalies_px, (-1, 2)))

    def _overlaps_region(self, axis_px: np.ndarray, region: Region, length_mm: float) -> bool:
        margin_px = _MOTION_MARGIN * length_mm / self.world_camera.plane_map.pixel_size_mm
        low_px, high_px = axis_px.min(axis=0) - margin_px, axis_px.max(axis=0) + margin_px
        return bool(((high_px > region.origin) & (low_px < region.origin + region.size)).all())

    def _withhold_moved_studs(self, observation: Observation, extent: Region) -> Observation:
        """Gives the studs in `extent` the status `motion`, and all of them if it contains none."""
        detections = dict(observation.detections)
        for name, detection in detections.items():
            axes_px = np.vstack([self.expected_points_px[name], detection.points_px])
            axes_px = axes_px[np.isfinite(axes_px).all(axis=1)]
            if self._overlaps_region(axes_px, extent, self.studs[name].length_mm):
                detections[name] = detection._replace(status="motion")
        if all(detection.status != "motion" for detection in detections.values()):
            return Observation("motion", capture=observation.capture)  # it may be an extra stud
        # A stud that moves may be detected twice.
        extra_detections = [
            item
            for item in observation.extra_detections
            if not self._overlaps_region(item.points_px, extent, 0)
        ]
        return dataclasses.replace(
            observation, detections=detections, extra_detections=extra_detections
        )

    def observe_capture(self, photo_paths: Sequence[Path] | None) -> Observation:
        """Returns the studs in a capture. A missing, unreadable or faulty one sets the status."""
        if not photo_paths:
            return Observation("no_capture")
        try:
            capture = self._read_capture(photo_paths)
        except InputError as error:
            _log.warning("%s", error)
            return Observation("unreadable", str(error))
        note = "; ".join(fault.description for fault in capture.faults)
        extent = None
        if capture.faults:
            _log.warning("%s: %s", photo_paths[0].parent, note)
            if not (extent := capture.faults[0].extent):
                return Observation(capture.faults[0].kind, note, capture)
        if isinstance(self.model, MultiObjectModel):
            observation = self._search_frame(self.model, capture)
        else:
            observation = self._search_regions(self.model, capture)
        detections = {
            name: self._check_detection(detection)
            for name, detection in observation.detections.items()
        }
        observation = dataclasses.replace(observation, detections=detections)
        if extent:
            return dataclasses.replace(self._withhold_moved_studs(observation, extent), note=note)
        return observation
