"""A plan: a part's nominal contours, its shapes, and the characteristics to inspect."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from metrology_core.errors import InputError
from metrology_core.measurement import verdicts
from planar_jax.gauging import trays
from planar_jax.gauging.extraction.fitting import ShapeFit, fit_shapes
from planar_jax.gauging.optics import Body, MeasurementImage, Optics, Station
from planar_jax.gauging.rims import move_to_outlines
from planar_jax.gauging.tolerancing.characteristics import (
    Characteristic,
    CharacteristicResult,
    compute_edge_allowances,
)
from planar_jax.gauging.tolerancing.measurements import Estimate
from planar_jax.gauging.tolerancing.profile import (
    PROFILE_NAME,
    Profile,
    ToleranceZone,
    build_tolerance_zone,
    select_wider_allowances,
)
from planar_jax.gauging.tolerancing.profile_check import ProfileResult
from planar_jax.geometry.complex_points import dot
from planar_jax.geometry.shapes import Pose, Shape

MAX_CHARACTERISTICS = 1000
_MIN_DEFAULT_SEARCH_RANGE_PX = 8.0
_DEFAULT_SEARCH_RANGE_FRACTION = 0.03  # of the part's radius
_MAX_SEARCH_RANGE_PX = 100.0
_CORNER_MARGIN_PX = 4.0
_MAX_WALL_SLOPE = 0.25  # the apparent width of a wall, over its height


@dataclasses.dataclass(frozen=True)
class InspectionResult:
    """The result of a plan on one part, on an object that is no part, or on an empty photo.

    Attributes:
        readings: By characteristic name, and last the profile's, which alone an object that is no
            part has.
        pose: Maps the plan's coordinates to the part's; None unless the part was measured.
        fits: By shape name.
        detection: The part's position in the photo; None if nothing was found.
        profile: The worst deviation from the nominal contours.
        optics: Projects `fits` and posed points; its y axis is negated for a turned-over part.
    """

    readings: Mapping[str, CharacteristicResult]
    pose: Pose | None = None
    fits: Mapping[str, ShapeFit] = dataclasses.field(default_factory=dict)
    detection: trays.Detection | None = None
    profile: ProfileResult | None = None
    optics: Optics | None = None

    @property
    def is_turned_over(self) -> bool:
        return bool(self.detection and self.detection.is_turned_over)

    @property
    def verdict(self) -> str:
        return verdicts.get_worst_verdict(result.verdict for result in self.readings.values())

    @property
    def failure_reason(self) -> str:
        """The part's status, or the characteristics that prevent a pass; otherwise empty."""
        if self.pose is None:
            return next(iter(self.readings.values())).status.replace("_", " ")
        verdict = self.verdict
        if verdict in ("", verdicts.PASS):
            return ""
        names = [name for name, result in self.readings.items() if result.verdict == verdict]
        if PROFILE_NAME in names and self.profile:
            cause = (self.profile.defect or self.profile.status).replace("_", " ")
            names = [f"{PROFILE_NAME} ({cause})", *names[:-1]]
        return ", ".join(names if len(names) <= 3 else [*names[:3], "..."])

    @property
    def summary(self) -> str:
        """The verdict, followed by any failure reason."""
        return ", ".join(filter(None, [self.verdict, self.failure_reason]))


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to measure on a part. Coordinates are on the plane, as the part was drawn or taught.

    Attributes:
        unit: `mm`, or `px` if the plan was taught without a calibration.
        body: The part's thickness and edge polarity.
        profile: The nominal contours, by which a part is found and with which it is compared.
        shapes, characteristics: By name.
        search_range: The maximum distance of a shape from its nominal position; None for a default.
        either_side: Whether a part that lies turned over is measured.
        datum_labels: The shape names of each datum, by the drawing's letter. Only `view` uses them.
    """

    unit: str
    body: Body
    profile: Profile
    shapes: Mapping[str, Shape] = dataclasses.field(default_factory=dict)
    characteristics: Mapping[str, Characteristic] = dataclasses.field(default_factory=dict)
    search_range: float | None = None
    either_side: bool = False
    datum_labels: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def profile_tolerance(self) -> float | None:
        """The profile's own tolerance, or else the median two-sided tolerance of the lengths."""
        if self.profile.tolerance:
            return self.profile.tolerance
        widths = [
            characteristic.limits[1] - characteristic.limits[0]
            for characteristic in self.characteristics.values()
            if characteristic.get_unit(self.unit) == self.unit
        ]
        finite_widths = list(filter(math.isfinite, widths))
        return round(statistics.median_low(finite_widths) / 2, 10) if finite_widths else None

    @functools.cached_property
    def limits_by_name(self) -> dict[str, tuple[float, float]]:
        """The limits of each characteristic, and last of the profile."""
        limits = {name: feature.limits for name, feature in self.characteristics.items()}
        return limits | {PROFILE_NAME: (-math.inf, self.profile_tolerance or math.inf)}

    @property
    def names_without_limits(self) -> list[str]:
        """The characteristics that are measured but get no verdict."""
        return [name for name, limits in self.limits_by_name.items() if np.isinf(limits).all()]

    def get_unit(self, name: str) -> str:
        """Returns the unit of the reading `name`."""
        return self.unit if name == PROFILE_NAME else self.characteristics[name].get_unit(self.unit)

    def describe_stale_nominals(self) -> str:
        """Returns a warning if the thickness was edited in the file after teaching, or else ""."""
        traced_mm, height_mm = self.profile.traced_height_mm, self.body.height_mm
        if traced_mm is None or height_mm in (None, traced_mm):
            return ""
        return (
            f"The nominals were measured for a thickness of {traced_mm:g} mm, but height_mm is "
            f"{height_mm:g}. If {traced_mm:g} was wrong, so are they: type the thickness again in "
            "view to correct them. If the part has changed, set traced_height_mm to the new value."
        )

    def check_station(self, station: Station, location: object = "plan") -> None:
        """Raises `InputError` if `station` has another unit, or cannot correct for the height."""
        if station.unit != self.unit:
            reason = f"the plan's unit is {self.unit}, but the station measures in {station.unit}"
            hint = "Add --calibration" if self.unit == "mm" else "Teach it with the calibration"
            raise InputError(location, reason, hint)
        try:
            station.check_body(self.body)
        except InputError as error:
            if self.body.height_mm is not None or self.profile.traced_height_mm is None:
                raise
            hint = "Type it in view, which also corrects the nominals that were measured without it"
            raise InputError(f"{location}, height_mm", error.args[1], hint) from error

    @functools.cached_property
    def is_material_dark(self) -> bool:
        """With edges on the top face, only the shapes' normals show the part's polarity."""
        if self.body.edges != "top":
            return self.body.is_dark
        contours, _ = self.profile.polygons.subdivide(self.profile.radius / 200)
        agreement = 0.0
        for shape in self.shapes.values():
            points = shape.sample_points(8)
            outward_normals = contours.project_points(points).normals
            agreement += shape.length * dot(shape.compute_normals(points), outward_normals).sum()
        return agreement >= 0

    @functools.cached_property
    def _edge_allowances(self) -> dict[str, float]:
        """How far the limits let each measured shape move, by shape name."""
        return compute_edge_allowances(self.characteristics.values(), self.shapes)

    def _compute_default_range(self, pixel_size: float) -> float:
        return max(
            _MIN_DEFAULT_SEARCH_RANGE_PX * pixel_size,
            _DEFAULT_SEARCH_RANGE_FRACTION * self.profile.radius,
        )

    def _compute_search_range(self, shape_name: str, pixel_size: float) -> float:
        """Returns a range wide enough to find, and so to fail, an edge far out of tolerance."""
        default_range = max(
            self._compute_default_range(pixel_size), 2 * self._edge_allowances.get(shape_name, 0)
        )
        return min(self.search_range or default_range, _MAX_SEARCH_RANGE_PX * pixel_size)

    def _compute_zone_limits(
        self, pixel_size: float
    ) -> tuple[float, tuple[tuple[Shape, float], ...]]:
        """Returns the tolerance of every edge, and the shapes that may deviate further."""
        # One feature's wide tolerance must not become the default of every edge.
        tolerance = self.profile.tolerance or min(
            self.profile_tolerance or math.inf, self._compute_default_range(pixel_size)
        )
        allowances = [(self.shapes[name], size) for name, size in self._edge_allowances.items()]
        return tolerance, select_wider_allowances(tolerance, allowances)

    @functools.cached_property
    def _get_zone(self) -> Callable[[float, float], ToleranceZone | None]:
        """Returns the zone for a pixel size and a blur in pixels, which a batch has few of."""

        def build_zone(pixel_size: float, blur_px: float) -> ToleranceZone | None:
            tolerance, allowances = self._compute_zone_limits(pixel_size)
            return build_tolerance_zone(self.profile, tolerance, allowances, pixel_size, blur_px)

        return functools.lru_cache(16)(build_zone)

    def build_unmeasured_result(
        self, status: str, detection: trays.Detection | None = None
    ) -> InspectionResult:
        """Returns the result for a photo or an object in which nothing could be measured."""
        reading = CharacteristicResult(math.nan, math.nan, status, verdicts.CANNOT_TELL)
        names = [PROFILE_NAME] if detection and not detection.pose else self.limits_by_name
        return InspectionResult(dict.fromkeys(names, reading), detection=detection)

    def _judge_profile(self, profile: ProfileResult) -> CharacteristicResult:
        estimate = Estimate(profile.value, profile.sigma, profile.status)
        verdict = verdicts.compute_verdict(profile.value, profile.sigma, upper=profile.limit)
        if verdict == verdicts.PASS and not self.profile_tolerance:
            verdict = ""  # the default range can reject a part, but is no reason to accept one
        return CharacteristicResult(*estimate, verdict)

    @functools.cached_property
    def _fitted_shape_names(self) -> tuple[str, ...]:
        name_lists = (entry.required_shape_names for entry in self.characteristics.values())
        return tuple(dict.fromkeys(name for names in name_lists for name in names))

    def _compute_readings(
        self, fits: Mapping[str, ShapeFit], pose: Pose, profile: ProfileResult
    ) -> dict[str, CharacteristicResult]:
        readings = {
            name: characteristic.evaluate(fits, self.shapes, pose, self.is_material_dark)
            for name, characteristic in self.characteristics.items()
        }
        return readings | {PROFILE_NAME: self._judge_profile(profile)}

    def build_measurement_key(self, pixel_size: float) -> tuple:
        """Returns a value that is equal for plans that find the same parts and edges in a photo."""
        searches = {
            name: (self.shapes[name], self._compute_search_range(name, pixel_size))
            for name in self._fitted_shape_names
        }
        zone_limits = self._compute_zone_limits(pixel_size)
        return self.body, self.profile, self.either_side, zone_limits, searches

    def rejudge_result(self, result: InspectionResult) -> InspectionResult:
        """Returns this plan's result, given that of a plan with the same measurement key."""
        if not (result.pose and result.profile):
            status = result.readings[PROFILE_NAME].status
            return self.build_unmeasured_result(status, result.detection)
        readings = self._compute_readings(result.fits, result.pose, result.profile)
        return dataclasses.replace(result, readings=readings)

    def _fit_shapes(
        self, shot: MeasurementImage, poses: Sequence[Pose], aligned_blur_px: float | None
    ) -> list[dict[str, ShapeFit]]:
        """Returns, for each of `poses`, the fits of the shapes that a characteristic needs."""
        pixel_size = shot.optics.pixel_size
        margin = _CORNER_MARGIN_PX * pixel_size + _MAX_WALL_SLOPE * (self.body.height_mm or 0)
        fits: list[dict[str, ShapeFit]] = [{} for _ in poses]
        for name in self._fitted_shape_names:
            shape = self.shapes[name].trim_ends(margin)
            expected = [shape.apply_pose(pose) for pose in poses]
            search_range = self._compute_search_range(name, pixel_size)
            shape_fits = fit_shapes(
                shot, expected, search_range, self.profile.dust_size, aligned_blur_px
            )
            for part_fits, fit in zip(fits, move_to_outlines(shot, shape_fits), strict=True):
                part_fits[name] = fit
        return fits

    def _measure_parts(
        self, shot: MeasurementImage, parts: Sequence[trays.Detection]
    ) -> list[InspectionResult]:
        """Returns the results of `parts`, which lie on the same side."""
        if not parts:
            return []
        if parts[0].is_turned_over:
            shot = dataclasses.replace(shot, optics=trays.reflect_optics(shot.optics))
        poses = [part.pose for part in parts if part.pose]
        # A part beyond its profile may have a second edge near the nominal one, so it is searched.
        blurs_px = {part.blur_px for part in parts}
        part_fits = self._fit_shapes(shot, poses, None if None in blurs_px else blurs_px.pop())
        results = []
        for part, pose, fits in zip(parts, poses, part_fits, strict=True):
            readings = self._compute_readings(fits, pose, part.profile)
            results.append(InspectionResult(readings, pose, fits, part, part.profile, shot.optics))
        return results

    def _detect_objects(self, shot: MeasurementImage) -> list[trays.Detection]:
        return trays.detect_objects(shot, self.profile, self._get_zone, self.either_side)

    def _measure_detections(
        self, shot: MeasurementImage, detections: Sequence[trays.Detection]
    ) -> list[InspectionResult]:
        results_by_number: dict[int, InspectionResult] = {}
        for is_turned_over in (False, True) if self.either_side else (False,):
            parts = [
                part for part in detections if part.pose and part.is_turned_over == is_turned_over
            ]
            results = self._measure_parts(shot, parts)
            results_by_number |= {
                part.number: result for part, result in zip(parts, results, strict=True)
            }
        return [
            results_by_number.get(detection.number)
            or self.build_unmeasured_result(detection.profile.status, detection)
            for detection in detections
        ]

    def gauge_parts(self, shot: MeasurementImage) -> list[InspectionResult]:
        """Returns a result for each part in reading order, and then for each other object.

        A photo with nothing to report has one result, whose status gives the reason.
        """
        if shot.status != "ok":
            return [self.build_unmeasured_result(shot.status)]
        results = self._measure_detections(shot, self._detect_objects(shot))
        return results or [self.build_unmeasured_result("part_not_found")]

    def gauge(self, shot: MeasurementImage, pose: Pose | None = None) -> InspectionResult:
        """Returns the result of the only part in `shot`, and ignores objects that are no part.

        A `pose` selects the nearest of several parts, and positions the shapes.
        """
        if shot.status != "ok":
            return self.build_unmeasured_result(shot.status)
        parts = [detection for detection in self._detect_objects(shot) if detection.pose]
        if pose is not None:
            centre = pose(self.profile.centroid)
            part = min(parts, key=lambda part: abs(part.position - centre), default=None)
            if not part or part.is_turned_over or abs(part.position - centre) > self.profile.radius:
                profile = ProfileResult(math.nan, math.nan, "part_not_found")
                part = trays.Detection(
                    1, centre, shot.optics.project_points(np.array([centre]))[0], profile
                )
            return self._measure_parts(shot, [part._replace(pose=pose)])[0]
        if len(parts) != 1:
            return self.build_unmeasured_result("several_parts" if parts else "part_not_found")
        return self._measure_detections(shot, parts)[0]
