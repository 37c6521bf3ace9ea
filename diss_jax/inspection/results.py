"""A stud's specification and measurement, and the result that compares them."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from diss_jax.geometry import Region
from diss_jax.inspection.reference_frame import UncertainVector
from metrology_core.measurement import verdicts

# Any other status except `ok` withholds a pass, but fails a stud only with a value out of limits.
FAILING_STATUSES = ("missing", "extra_stud", "wrong_class")


class UncertainScalar(NamedTuple):
    """A value and its standard deviation. Both are NaN if it was not measured."""

    value: float = math.nan
    sigma: float = math.nan


@dataclasses.dataclass(frozen=True)
class StudMeasurement:
    """What a station measured of one stud, in the drawing's axes.

    Attributes:
        status: `ok`, or the reason why the stud cannot pass.
        note: Details of the status.
        position_mm: The base's position.
        tilt_deg: A vector towards the tip, whose length is the angle from the sheet's normal.
        height_mm: The base's height above the calibrated plane, if several cameras see it.
        length_mm: The distance from the base to the tip.
    """

    status: str
    note: str = ""
    position_mm: UncertainVector | None = None
    tilt_deg: UncertainVector | None = None
    height_mm: UncertainScalar = UncertainScalar()  # noqa: RUF009 (it is immutable)
    length_mm: UncertainScalar = UncertainScalar()  # noqa: RUF009


class Characteristic(NamedTuple):
    """A measured value and its limits."""

    name: str
    unit: str
    value: float
    sigma: float
    lower: float
    upper: float

    @property
    def verdict(self) -> str:
        return verdicts.compute_verdict(self.value, self.sigma, self.lower, self.upper)


class StudResult(NamedTuple):
    """One stud's result, in the drawing's axes. A value that was not measured is NaN.

    The field names are the documented CSV columns, in order.
    """

    x_mm: float = math.nan
    y_mm: float = math.nan
    sigma_x_mm: float = math.nan
    sigma_y_mm: float = math.nan
    dx_mm: float = math.nan
    dy_mm: float = math.nan
    offset_mm: float = math.nan
    sigma_offset_mm: float = math.nan
    lean_x_deg: float = math.nan
    lean_y_deg: float = math.nan
    lean_deg: float = math.nan
    sigma_lean_deg: float = math.nan
    z_mm: float = math.nan
    sigma_z_mm: float = math.nan
    length_mm: float = math.nan
    sigma_length_mm: float = math.nan
    status: str = "ok"
    note: str = ""
    verdict: str = verdicts.CANNOT_TELL

    @classmethod
    def from_measurement(
        cls, measurement: StudMeasurement, nominal: UncertainVector | None = None
    ) -> "StudResult":
        """Returns the values, with the verdict that the status alone gives."""
        position, tilt = measurement.position_mm, measurement.tilt_deg
        deviation = position - nominal if position and nominal else None
        unmeasured = (math.nan,) * 4
        verdict = verdicts.PASS if measurement.status == "ok" else verdicts.CANNOT_TELL
        values = [
            *((*position.xy, *position.sigmas) if position else unmeasured),
            *((*deviation.xy, *deviation.length_and_sigma) if deviation else unmeasured),
            *((*tilt.xy, *tilt.length_and_sigma) if tilt else unmeasured),
            *measurement.height_mm,
            *measurement.length_mm,
            measurement.status,
            measurement.note,
            verdicts.FAIL if measurement.status in FAILING_STATUSES else verdict,
        ]
        return cls._make(values)


@dataclasses.dataclass(frozen=True)
class StudSpecification:
    """One stud's nominal dimensions and tolerances. An unspecified tolerance is infinite.

    Attributes:
        expected_base_mm: [3] in the world frame; the stud is searched for around it.
        region: Where the station's first camera sees the stud, if the stations file says.
        class_name: The model's class of this stud, or None to accept any.
    """

    expected_base_mm: np.ndarray
    region: Region | None
    class_name: str | None
    nominal: UncertainVector | None
    length_mm: float
    length_tolerance_mm: float
    sheet_tolerance_mm: float
    position_tolerance_mm: float
    tilt_tolerance_deg: float

    @property
    def sheet_height_mm(self) -> float:
        return float(self.expected_base_mm[2])

    @property
    def expected_points_mm(self) -> np.ndarray:
        """The [2, 3] base and tip in the world frame."""
        return self.expected_base_mm + np.outer([0, self.length_mm], [0, 0, 1])

    def get_characteristics(self, result: StudResult) -> list[Characteristic]:
        """Returns each measured value of `result` with its limits."""
        offset_limits = (-math.inf, self.position_tolerance_mm)
        tilt_limits = (-math.inf, self.tilt_tolerance_deg)
        length_limits = self.length_mm + np.array([-1, 1]) * self.length_tolerance_mm
        height_limits = self.sheet_height_mm + np.array([-1, 1]) * self.sheet_tolerance_mm
        characteristics = [
            Characteristic(
                "offset", "mm", result.offset_mm, result.sigma_offset_mm, *offset_limits
            ),
            Characteristic("lean", "deg", result.lean_deg, result.sigma_lean_deg, *tilt_limits),
            Characteristic(
                "length", "mm", result.length_mm, result.sigma_length_mm, *length_limits
            ),
            Characteristic("height", "mm", result.z_mm, result.sigma_z_mm, *height_limits),
        ]
        return [item for item in characteristics if not math.isnan(item.value)]

    def evaluate_measurement(self, measurement: StudMeasurement) -> StudResult:
        """Returns the result, with the worst verdict of the status and of the measured values."""
        result = StudResult.from_measurement(measurement, self.nominal)
        value_verdicts = (item.verdict for item in self.get_characteristics(result))
        verdict = verdicts.get_worst_verdict([result.verdict, *value_verdicts])
        return result._replace(verdict=verdict)
