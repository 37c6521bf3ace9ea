"""Measures a station's studs: from its cameras' observations to each stud's pose and verdict."""

import concurrent.futures
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diss_jax.inspection.cameras import Detection, Observation, StationCamera
from diss_jax.inspection.reference_frame import DatumReferenceFrame, UncertainVector, locate_point
from diss_jax.inspection.results import (
    StudMeasurement,
    StudResult,
    StudSpecification,
    UncertainScalar,
)
from diss_jax.inspection.shadow_edges import View
from diss_jax.inspection.stud_fit import MIN_SHADOW_COUNT, StudFit, StudPriors, fit_studs
from diss_jax.inspection.stud_model import BASE, SLOPE, TIP, normalise_vectors

_MAX_TILT_DEG = 45.0
_MAX_KEYPOINT_SIGMAS = 5.0
_MAX_CAMERA_THREADS = 4
_DIFFERENCE_STEP = 1e-6
_SAME_STUD_MM = 3.0  # two cameras' extra studs that are nearer than this are one stud
_NO_DETECTION = Detection("outside_calibrated_area")


class StationReading(NamedTuple):
    """One part at one station.

    Attributes:
        results: By stud name, followed by the extra studs.
        observations: Each camera's, whose detections include the named extra studs.
        fits: By stud name, for those that were found.
    """

    results: dict[str, StudResult]
    observations: Sequence[Observation]
    fits: Mapping[str, StudFit]


def _compute_dimensions(poses: np.ndarray) -> np.ndarray:
    """Returns [case, 6] values for [case, 8] poses: the base, the length and the tilt in degrees.

    The tilt's axes are the world's, after the smallest rotation that makes the sheet level.
    """
    shafts_mm = poses[:, TIP] - poses[:, BASE]
    axes = normalise_vectors(shafts_mm)
    normals = normalise_vectors(np.insert(-poses[:, SLOPE], 2, 1, axis=1))
    cosines = np.vecdot(axes, normals)[:, None]
    lateral = axes[:, :2] - normals[:, :2] * (cosines + axes[:, 2:]) / (1 + normals[:, 2:])
    angles_rad = np.arctan2(np.linalg.norm(lateral, axis=1, keepdims=True), cosines)
    tilts_deg = np.degrees(angles_rad) * normalise_vectors(lateral)
    return np.column_stack([poses[:, BASE], np.linalg.norm(shafts_mm, axis=1), tilts_deg])


def convert_fit(fit: StudFit, frame: DatumReferenceFrame, view_count: int) -> StudMeasurement:
    """Returns the values that the views and the shadows determine."""
    if fit.keypoint_residual > _MAX_KEYPOINT_SIGMAS:
        note = f"an end of the stud is {fit.keypoint_residual:.0f} sigma from the fitted pose"
        return StudMeasurement("views_disagree" if view_count > 1 else "shadows_disagree", note)
    values, *perturbed = _compute_dimensions(fit.pose + _DIFFERENCE_STEP * np.eye(9, 8, -1))
    jacobian = (np.array(perturbed) - values).T / _DIFFERENCE_STEP
    errors = (jacobian @ fit.correlated_errors, jacobian @ fit.independent_errors)
    sigmas = np.linalg.norm(np.hstack(errors), axis=1)
    height, length = map(UncertainScalar, values[2:4].tolist(), sigmas[2:4].tolist())
    position = frame.transform_position(UncertainVector.from_rows(values, *errors))
    tilt = UncertainVector.from_rows(values[4:], *(rows[4:] for rows in errors))
    if view_count == 1:
        height = UncertainScalar()
    if not fit.has_shadows:
        note = f"fewer than {MIN_SHADOW_COUNT} of its shadows can be measured"
        length = length if view_count > 1 else UncertainScalar()
        return StudMeasurement("no_shadow", note, position, None, height, length)
    if not abs(tilt.value) < _MAX_TILT_DEG:
        return StudMeasurement("implausible_lean")
    tilt = tilt.rotate_vector(1 / frame.rotation)
    return StudMeasurement("ok", "", position, tilt, height, length)


def _describe_cameras(detections: Mapping[str, Detection], status: str) -> str:
    names = (name for name, detection in detections.items() if detection.status == status)
    return f"in {' and '.join(names)}"


@dataclasses.dataclass(frozen=True)
class StudStation:
    """The cameras that measure one set of studs. The first one defines the drawing's axes.

    Attributes:
        source_paths: The files that it was loaded from, as (role, path).
    """

    cameras: Sequence[StationCamera]
    reference_frame: DatumReferenceFrame
    source_paths: Sequence[tuple[str, Path]] = ()

    @property
    def studs(self) -> Mapping[str, StudSpecification]:
        return self.cameras[0].studs

    def replace_studs(self, studs: Mapping[str, StudSpecification]) -> "StudStation":
        cameras = [dataclasses.replace(camera, studs=studs) for camera in self.cameras]
        return dataclasses.replace(self, cameras=cameras)

    def count_views(self, stud_name: str) -> int:
        """Returns the number of cameras whose calibrated area contains the stud."""
        return sum(stud_name in camera.expected_points_px for camera in self.cameras)

    def _fit_studs(self, observations: Sequence[Observation]) -> dict[str, StudFit]:
        """Returns the fit of each stud whose ends at least one camera found."""
        names = [
            name
            for name in self.studs
            if any(item.detections.get(name, _NO_DETECTION).has_points for item in observations)
        ]
        if not names:
            return {}
        views = []
        for camera, observation in zip(self.cameras, observations, strict=True):
            assert observation.capture
            detections = [observation.detections.get(name, _NO_DETECTION) for name in names]
            detections = [item if item.has_points else _NO_DETECTION for item in detections]
            points_px = np.array([detection.points_px for detection in detections])
            sigma_px = np.array([detection.sigma_px for detection in detections])
            photos = observation.capture.photos
            views.append(
                View(camera.world_camera, photos, camera.world_lights, points_px, sigma_px)
            )
        studs = [self.studs[name] for name in names]
        priors = StudPriors(
            np.array([stud.length_mm for stud in studs]),
            np.array([stud.sheet_height_mm for stud in studs]),
            np.array([stud.sheet_tolerance_mm for stud in studs]) / np.sqrt(3),  # uniform
        )
        return dict(zip(names, fit_studs(views, priors), strict=True))

    def _measure_stud(
        self, name: str, observations: Sequence[Observation], fit: StudFit | None
    ) -> StudMeasurement:
        detections, faults = {}, []
        for camera, observation in zip(self.cameras, observations, strict=True):
            detection = observation.detections.get(name)
            if observation.status != "ok" or (detection and detection.status == "motion"):
                note = ": ".join(filter(None, [camera.name, observation.note]))
                faults.append(StudMeasurement((detection or observation).status, note))
            elif detection:
                detections[camera.name] = detection
        statuses = {detection.status for detection in detections.values()}
        # A weld bead may be taken for an unfamiliar stud, but it casts no shadow like one.
        has_no_shadow = fit is not None and not fit.has_shadows
        if statuses and statuses <= {"no_object", *(["unfamiliar"] if has_no_shadow else [])}:
            return StudMeasurement("missing")  # one sound capture is enough for that
        if faults:
            return faults[0]
        if not detections:
            return StudMeasurement("outside_calibrated_area")
        for detection in detections.values():
            if detection.status == "no_object":
                note = f"no stud is found {_describe_cameras(detections, 'no_object')}"
                return StudMeasurement("views_disagree", note)
            if not detection.has_points:
                note = _describe_cameras(detections, detection.status)
                return StudMeasurement(detection.status, note)
        expected_class = self.studs[name].class_name
        classes = {detection.class_name for detection in detections.values()}
        if expected_class is not None and expected_class not in classes:
            note = f"the class is {min(classes)}, not {expected_class}"
            return StudMeasurement("wrong_class", note)
        if expected_class is not None and len(classes) > 1:
            note = f"the classes are {' and '.join(sorted(classes))}"
            return StudMeasurement("views_disagree", note)
        assert fit
        measurement = convert_fit(fit, self.reference_frame, len(detections))
        if "unfamiliar" in statuses:
            note = (
                f"it looks unlike the labelled studs {_describe_cameras(detections, 'unfamiliar')}"
            )
            return dataclasses.replace(measurement, status="unfamiliar", note=note)
        return measurement

    def measure_studs(
        self, observations: Sequence[Observation]
    ) -> tuple[dict[str, StudMeasurement], dict[str, StudFit], list[Observation]]:
        """Returns the measurements and fits by stud name, and `observations` with the anomalies."""
        is_sound = all(observation.status == "ok" for observation in observations)
        fits = self._fit_studs(observations) if is_sound else {}
        checked = []
        for camera, observation in zip(self.cameras, observations, strict=True):
            detections = {
                name: camera.check_surface(item, fits[name]) if name in fits else item
                for name, item in observation.detections.items()
            }
            checked.append(dataclasses.replace(observation, detections=detections))
        measurements = {n: self._measure_stud(n, checked, fits.get(n)) for n in self.studs}
        return measurements, fits, checked

    def _measure_extra_stud(self, camera: StationCamera, detection: Detection) -> StudMeasurement:
        """Returns the position of an extra stud's base on the nearest stud's nominal sheet."""
        status = "extra_stud" if detection.status in ("ok", "several_objects") else "unfamiliar"
        note = f"it matches no nominal, in {camera.name}"
        if not np.isfinite(detection.points_px).all():
            return StudMeasurement(status, note)
        on_plane = locate_point(camera.world_camera, detection.points_px[0], detection.sigma_px[0])
        bases_mm = np.array([stud.expected_base_mm for stud in self.studs.values()])
        nearest_index = np.abs(bases_mm @ [1, 1j, 0] - on_plane.value).argmin()
        value = camera.locate_pixels(detection.points_px[:1], bases_mm[[nearest_index], 2]).item()
        position = self.reference_frame.transform_position(on_plane._replace(value=value))
        return StudMeasurement(status, note, position)

    def _name_extra_studs(
        self, observations: Sequence[Observation]
    ) -> tuple[dict[str, StudResult], list[Observation]]:
        """Returns one result for each extra stud, and `observations` with their detections."""
        results: dict[str, StudResult] = {}
        named_observations = []
        for camera, observation in zip(self.cameras, observations, strict=True):
            detections = dict(observation.detections)
            for detection in observation.extra_detections:
                result = StudResult.from_measurement(self._measure_extra_stud(camera, detection))
                same_names = (
                    name
                    for name, other in results.items()
                    if name not in detections
                    and np.hypot(other.x_mm - result.x_mm, other.y_mm - result.y_mm) < _SAME_STUD_MM
                )
                name = next(same_names, f"extra {len(results) + 1}")
                while name in self.studs:
                    name += "+"
                if name not in results or result.status == "extra_stud":
                    results[name] = result
                detections[name] = detection
            named_observations.append(dataclasses.replace(observation, detections=detections))
        return results, named_observations

    def inspect_part(self, photo_paths: Mapping[str, Sequence[Path]]) -> StationReading:
        """Returns the reading of one part, given its photos by camera name."""
        capture_paths = [photo_paths.get(camera.name) for camera in self.cameras]
        with concurrent.futures.ThreadPoolExecutor(_MAX_CAMERA_THREADS) as pool:
            observations = list(
                pool.map(StationCamera.observe_capture, self.cameras, capture_paths)
            )
        measurements, fits, observations = self.measure_studs(observations)
        results = {
            name: self.studs[name].evaluate_measurement(measurement)
            for name, measurement in measurements.items()
        }
        extra_results, observations = self._name_extra_studs(observations)
        return StationReading(results | extra_results, observations, fits)
