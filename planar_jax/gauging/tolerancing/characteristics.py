"""A characteristic is a measurement with limits. Plan files and tables call it a feature."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from metrology_core.errors import InputError
from metrology_core.measurement import verdicts
from planar_jax.gauging.extraction.fitting import ShapeFit
from planar_jax.gauging.tolerancing import callouts
from planar_jax.gauging.tolerancing.measurements import (
    MEASUREMENTS,
    Estimate,
    Measurement,
    compute_measurement,
)
from planar_jax.geometry.shapes import Pose, Shape

_DEFINITIONS: dict[str, Measurement | callouts.Callout] = {**MEASUREMENTS, **callouts.CALLOUTS}
# An edge may move by half of these: they span two opposite edges, or a zone on both sides.
_TWO_SIDED_MEASUREMENTS = ("diameter", "concentricity", *callouts.CALLOUTS)

_SIZE_MEASUREMENTS = ("diameter", "inscribed_diameter", "circumscribed_diameter", "width")


class CharacteristicResult(NamedTuple):
    """One characteristic in one photo. `value` and `sigma` are NaN unless `status` is `ok`."""

    value: float
    sigma: float
    status: str
    verdict: str


@dataclasses.dataclass(frozen=True)
class Characteristic:
    """One dimension or geometric tolerance of the drawing.

    Attributes:
        measurement: A key of `MEASUREMENTS` or `CALLOUTS`.
        shape_names: The plan's shapes that are measured.
        nominal, tolerance: Symmetric limits. Without a nominal, the tolerance of a form,
            orientation or location is its upper limit.
        lower, upper: One or both absolute limits, as an alternative to `tolerance`.
        modifiers: A callout's datums and material condition.
    """

    measurement: str
    shape_names: tuple[str, ...]
    nominal: float | None = None
    tolerance: float | None = None
    lower: float | None = None
    upper: float | None = None
    modifiers: callouts.Modifiers = dataclasses.field(default_factory=callouts.Modifiers)

    @property
    def ideal_is_zero(self) -> bool:
        return _DEFINITIONS[self.measurement].ideal_is_zero

    @functools.cached_property
    def required_shape_names(self) -> tuple[str, ...]:
        """The shapes that must be fitted: those that are measured, then the datums."""
        datum_names = (name for datum in self.modifiers.datums for name in datum)
        return tuple(dict.fromkeys([*self.shape_names, *datum_names]))

    @functools.cached_property
    def limits(self) -> tuple[float, float]:
        """The lower and upper limits; an unspecified limit is infinite."""
        if self.tolerance is None:
            lower = -math.inf if self.lower is None else self.lower
            upper = math.inf if self.upper is None else self.upper
            return lower, upper
        if self.ideal_is_zero and not self.nominal:
            return -math.inf, self.tolerance
        assert self.nominal is not None
        return self.nominal - self.tolerance, self.nominal + self.tolerance

    def get_unit(self, length_unit: str) -> str:
        return "deg" if self.measurement == "angle" else length_unit

    def judge_estimate(self, estimate: Estimate) -> CharacteristicResult:
        """Returns `estimate` with its verdict against the limits."""
        verdict = verdicts.compute_verdict(estimate.value, estimate.sigma, *self.limits)
        return CharacteristicResult(*estimate, verdict)

    def evaluate(
        self,
        fits: Mapping[str, ShapeFit],
        shapes: Mapping[str, Shape],
        pose: Pose,
        is_dark: bool = True,
    ) -> CharacteristicResult:
        """Returns the value and verdict on one part.

        Args:
            fits: By name; at least of `required_shape_names`.
            shapes: The plan's nominal shapes.
            pose: Maps the plan's coordinates to the part.
            is_dark: Whether the part is the dark side of its edges.
        """
        fits = {name: fits[name] for name in self.required_shape_names}
        if self.measurement in MEASUREMENTS:
            return self.judge_estimate(compute_measurement(self.measurement, list(fits.values())))
        estimate = callouts.compute_callout(
            self.measurement, self.shape_names, self.modifiers, fits, shapes, pose, is_dark
        )
        return self.judge_estimate(estimate)

    def compute_edge_allowance(self, shapes: Mapping[str, Shape]) -> float:
        """Returns how far the limits let the edges of `shape_names` move from the plan's `shapes`.

        It is 0 without limits.
        """
        selected_shapes = [shapes[name] for name in self.shape_names]
        reference = 0.0
        if not self.ideal_is_zero:
            compute = MEASUREMENTS.get(self.measurement, MEASUREMENTS["diameter"]).compute
            assert compute
            reference = compute(*selected_shapes)
        finite_limits = filter(math.isfinite, self.limits)
        allowance = max((abs(limit - reference) for limit in finite_limits), default=0.0)
        if self.measurement == "angle":
            return math.radians(allowance) * min(shape.length for shape in selected_shapes) / 2
        return allowance / 2 if self.measurement in _TWO_SIDED_MEASUREMENTS else allowance

    def check_definition(self, location: str, shapes: Mapping[str, Shape]) -> None:
        """Raises `InputError` if the characteristic cannot be measured on `shapes`, or judged."""
        self._check_shapes(location, shapes)
        callouts.check_modifiers(
            location, self.measurement, self.shape_names, self.modifiers, shapes
        )
        self._check_limits(location)

    def _check_shapes(self, location: str, shapes: Mapping[str, Shape]) -> None:
        if self.measurement not in _DEFINITIONS:
            hint = f"Give one of {', '.join(_DEFINITIONS)}"
            raise InputError(location, f"there is no measure {self.measurement!r}", hint)
        for name in self.required_shape_names:
            if name not in shapes:
                raise InputError(location, f"there is no shape {name!r}", "Name one under [shapes]")
        measurement = _DEFINITIONS[self.measurement]
        has_duplicates = len(set(self.shape_names)) < len(self.shape_names)
        selected_shapes = [shapes[name] for name in self.shape_names]
        if has_duplicates or not selected_shapes or not measurement.accepts_shapes(selected_shapes):
            reason = (
                f"{self.measurement} needs {measurement.shape_description}, "
                f"not {list(self.shape_names)!r:.200}"
            )
            raise InputError(location, reason, "Choose other shapes")

    def _check_limits(self, location: str) -> None:
        if self.tolerance is not None:
            for key, limit in (("lower", self.lower), ("upper", self.upper)):
                if limit is not None:
                    reason = f"tolerance {self.tolerance:g} conflicts with {key} {limit:g}"
                    raise InputError(location, reason, "Give a tolerance or limits, not both")
            if self.nominal is None and not self.ideal_is_zero:
                reason = f"tolerance {self.tolerance:g} has no nominal"
                raise InputError(location, reason, "Add the nominal")
        if self.measurement in callouts.CALLOUTS and self.ideal_is_zero and self.nominal:
            reason = f"{self.measurement} has the nominal {self.nominal:g}, but its ideal is 0"
            raise InputError(location, reason, "Remove the nominal; the shapes hold the dimensions")
        lower, upper = self.limits
        # With a material condition, the bonus can make a position negative.
        has_bonus = bool(self.modifiers.mmc or self.modifiers.lmc)
        if not lower < upper or upper < 0 or (upper == 0 and not has_bonus):
            reason = f"no value can meet the limits {lower:g} to {upper:g}"
            hint = "Give a tolerance above 0, or limits as sizes and not as deviations"
            raise InputError(location, reason, hint)
        nonzero_limits = [limit for limit in (self.lower, self.upper) if limit]
        if nonzero_limits and min(nonzero_limits) < (self.nominal or 0) / 2:
            reason = f"the limits {lower:g} to {upper:g} look like deviations from the nominal"
            raise InputError(location, reason, "Give the limits as sizes")


def compute_edge_allowances(
    characteristics: Collection[Characteristic], shapes: Mapping[str, Shape]
) -> dict[str, float]:
    """Returns how far the limits let each measured shape move, by shape name.

    The widest limits apply, but a feature may use its position and its size tolerance at once.
    """
    pairs = [(entry, entry.compute_edge_allowance(shapes)) for entry in characteristics]
    size_allowances: dict[str, float] = {}
    for characteristic, allowance in pairs:
        if characteristic.measurement in _SIZE_MEASUREMENTS:
            # About its centre, each side of a width takes half of its tolerance.
            side_allowance = allowance / len(characteristic.shape_names)
            for name in characteristic.shape_names:
                size_allowances[name] = max(side_allowance, size_allowances.get(name, 0))
    allowances: dict[str, float] = {}
    for characteristic, allowance in pairs:
        modifiers = characteristic.modifiers
        # At its far limit of size, a feature has the size's whole range as a bonus.
        size_factor = 3 if modifiers.mmc or modifiers.lmc else 1
        size_factor *= characteristic.measurement == "position"
        for name in characteristic.shape_names:
            total = allowance + size_factor * size_allowances.get(name, 0)
            allowances[name] = max(total, allowances.get(name, 0))
    return allowances
