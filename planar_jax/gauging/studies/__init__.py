"""Gauge repeatability and reproducibility (AIAG), by crossed analysis of variance.

`loading` reads a `Study` from a table, whose structure `table_layout` infers. `capability` and
`control_charts` hold the process statistics.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import scipy.special

_SIGNIFICANCE_LEVEL = 0.05  # an interaction with a larger p-value is pooled
_STUDY_VARIATION_SIGMAS = 6
MIN_RESOLUTION_STEPS = 10  # AIAG's rule of ten


@dataclasses.dataclass(frozen=True)
class Study:
    """Each operator's repeated readings of each part.

    Attributes:
        name: The measured characteristic.
        parts: The parts' names.
        operators: The operators' names.
        values: [part, operator, trial] readings.
        tolerance: The upper limit minus the lower limit, if both are known.
    """

    name: str
    parts: tuple[str, ...]
    operators: tuple[str, ...]
    values: np.ndarray
    tolerance: float | None = None

    @property
    def resolution(self) -> float:
        """The smallest step within any operator's readings, since each may have another zero."""
        by_operator = self.values.swapaxes(0, 1).reshape(self.values.shape[1], -1)
        rounding_error = 1e-12 * np.abs(self.values).max()
        for readings in (by_operator, self.values.ravel()):
            steps = np.diff(np.sort(readings))
            if (steps > rounding_error).any():
                return float(steps[steps > rounding_error].min())
        return 0.0

    @property
    def quantisation_sigma(self) -> float:
        """The standard deviation of rounding a reading to `resolution`."""
        return self.resolution / math.sqrt(12)


class AnovaRow(NamedTuple):
    """One source of variation. `p_value` is NaN where there is no F-test."""

    degrees_of_freedom: int
    sum_of_squares: float
    p_value: float = math.nan

    @property
    def mean_square(self) -> float:
        return self.sum_of_squares / self.degrees_of_freedom if self.degrees_of_freedom else 0.0


@dataclasses.dataclass(frozen=True)
class Analysis:
    """A study's ANOVA table, and its variance components as standard deviations in its unit."""

    study: Study
    sources: dict[str, AnovaRow]
    repeatability_sigma: float  # equipment variation (EV); at least `study.quantisation_sigma`
    operator_sigma: float
    interaction_sigma: float  # 0 if pooled with the repeatability
    part_sigma: float  # part variation (PV)

    @property
    def is_pooled(self) -> bool:
        """Whether the interaction was tested, and is not significant."""
        return self.sources["Part x operator"].p_value > _SIGNIFICANCE_LEVEL

    @property
    def reproducibility_sigma(self) -> float:
        """Appraiser variation (AV)."""
        return math.hypot(self.operator_sigma, self.interaction_sigma)

    @property
    def gauge_sigma(self) -> float:
        """Combined repeatability and reproducibility (GRR)."""
        return math.hypot(self.repeatability_sigma, self.reproducibility_sigma)

    @property
    def total_sigma(self) -> float:
        return math.hypot(self.gauge_sigma, self.part_sigma)

    @property
    def percent_grr(self) -> float:
        return 100 * self.gauge_sigma / self.total_sigma

    @property
    def ndc(self) -> float:
        """The number of distinct categories, before rounding down."""
        return 1.41 * self.part_sigma / self.gauge_sigma

    def compute_percent_of_tolerance(self, sigma: float) -> float | None:
        """Returns 6 `sigma` as a percentage of the tolerance, or None if there is no tolerance."""
        tolerance = self.study.tolerance
        return 100 * _STUDY_VARIATION_SIGMAS * sigma / tolerance if tolerance else None

    @property
    def is_limited_by_resolution(self) -> bool:
        """Whether the readings repeat more closely than they are rounded."""
        return self.repeatability_sigma <= self.study.quantisation_sigma

    @property
    def resolution_step_count(self) -> float:
        """The resolution's steps in the tolerance if known, and else in the total variation."""
        width = self.study.tolerance or _STUDY_VARIATION_SIGMAS * self.total_sigma
        return round(width / self.study.resolution, 6)

    @property
    def judgement(self) -> str:
        """AIAG's rating, relative to the tolerance if known and else to the total variation."""
        if self.resolution_step_count < MIN_RESOLUTION_STEPS:
            return "unacceptable"
        percent = self.compute_percent_of_tolerance(self.gauge_sigma) or self.percent_grr
        return "acceptable" if percent < 10 else "marginal" if percent <= 30 else "unacceptable"


def _apply_f_test(effect: AnovaRow, error: AnovaRow) -> AnovaRow:
    """Returns `effect` with the p-value of its F-test against `error`."""
    if not (effect.degrees_of_freedom and error.sum_of_squares):
        return effect._replace(p_value=0.0 if effect.sum_of_squares else math.nan)
    f_ratio = effect.mean_square / error.mean_square
    p_value = scipy.special.fdtrc(effect.degrees_of_freedom, error.degrees_of_freedom, f_ratio)
    return effect._replace(p_value=float(p_value))


def _estimate_sigma(effect: AnovaRow, error: AnovaRow, readings_per_level: int) -> float:
    """Returns the square root of an effect's variance component, clamped at 0."""
    return math.sqrt(max(effect.mean_square - error.mean_square, 0) / readings_per_level)


def analyse(study: Study) -> Analysis:
    """Returns the random-effects analysis. An interaction with p above 0.05 is pooled."""
    values = study.values - study.values.mean()
    part_count, operator_count, trial_count = values.shape
    cell_means = values.mean(axis=2, keepdims=True)
    part_means = cell_means.mean(axis=1, keepdims=True)
    operator_means = cell_means.mean(axis=0, keepdims=True)

    def build_row(degrees_of_freedom: int, effects: np.ndarray) -> AnovaRow:
        sum_of_squares = float(np.mean(effects**2) * values.size) if degrees_of_freedom else 0.0
        return AnovaRow(degrees_of_freedom, sum_of_squares)

    residual = build_row(part_count * operator_count * (trial_count - 1), values - cell_means)
    interaction_effects = cell_means - part_means - operator_means
    interaction = build_row((part_count - 1) * (operator_count - 1), interaction_effects)
    interaction = _apply_f_test(interaction, residual)
    if interaction.p_value <= _SIGNIFICANCE_LEVEL:
        repeatability = residual
        main_effect_error = interaction
    else:
        repeatability = AnovaRow(
            residual.degrees_of_freedom + interaction.degrees_of_freedom,
            residual.sum_of_squares + interaction.sum_of_squares,
        )
        main_effect_error = repeatability
    part = _apply_f_test(build_row(part_count - 1, part_means), main_effect_error)
    operator = _apply_f_test(build_row(operator_count - 1, operator_means), main_effect_error)
    return Analysis(
        study,
        sources={
            "Part": part,
            "Operator": operator,
            "Part x operator": interaction,
            "Repeatability": residual,
        },
        # Readings that repeat exactly hide the rounding error, so the larger counts, as in VDA 5.
        repeatability_sigma=max(math.sqrt(repeatability.mean_square), study.quantisation_sigma),
        operator_sigma=_estimate_sigma(operator, main_effect_error, part_count * trial_count),
        interaction_sigma=_estimate_sigma(main_effect_error, repeatability, trial_count),
        part_sigma=_estimate_sigma(part, main_effect_error, operator_count * trial_count),
    )
