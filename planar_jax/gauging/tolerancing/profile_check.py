"""Finds each part's worst deviation from its profile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metrology_core.measurement import verdicts
from planar_jax.gauging.extraction.alignment import Placement
from planar_jax.gauging.extraction.objects import ObjectSet
from planar_jax.gauging.tolerancing.faint_defects import measure_faint_defects
from planar_jax.gauging.tolerancing.profile import Profile, ToleranceZone
from planar_jax.gauging.tolerancing.profile_comparison import (
    COARSE_OUTLINE,
    DEFECT_NAMES,
    FAINT_EDGE,
    MISSING_CONTOUR,
    Comparison,
    Defects,
    EdgeDeviations,
)


class ProfileResult(NamedTuple):
    """A part's worst deviation from its profile. Positions are in the plan's coordinates.

    Attributes:
        value, sigma: The deviation or, for a whole contour, its diameter; NaN unless `ok`.
        status: `ok`, or the reason why the photo cannot decide.
        limit: The tolerance at `position`; 0 for a whole contour.
        defect: The kind of deviation.
        flagged_points: [point] every position that does not pass.
        edges: The deviation of every edge point.
    """

    value: float
    sigma: float
    status: str
    limit: float = math.nan
    defect: str = ""
    position: complex = complex(math.nan, math.nan)
    flagged_points: np.ndarray = np.zeros(0, complex)
    edges: EdgeDeviations | None = None


def _apply_margins(defects: Defects, zone: ToleranceZone, part_sigmas: np.ndarray) -> Defects:
    """Returns `defects`, undecided where the error of the nominal contour may explain a failure."""
    if not zone.margins.any():
        return defects
    excesses = defects.values - defects.limits
    margins = np.zeros(len(excesses))
    projection = zone.template.contours.project_points(defects.positions[excesses > 0])
    margins[excesses > 0] = zone.margins[projection.indices]
    guard_bands = verdicts.GUARD_SIGMAS * part_sigmas[defects.part_ids]
    is_undecided = (excesses < margins + guard_bands) & (margins > 0)
    is_undecided &= defects.kinds < MISSING_CONTOUR
    return defects._replace(kinds=np.where(is_undecided, COARSE_OUTLINE, defects.kinds))


def _select_worst(defects: Defects, part_sigmas: np.ndarray) -> list[ProfileResult]:
    """Returns each part's deviation with the worst verdict, and then furthest beyond its limit."""
    sigmas = np.hypot(part_sigmas[defects.part_ids], defects.extra_sigmas)
    excesses = defects.values - defects.limits
    has_size = defects.kinds < FAINT_EDGE
    is_passed = has_size & (excesses <= -verdicts.GUARD_SIGMAS * sigmas)
    is_failed = has_size & (excesses > verdicts.GUARD_SIGMAS * sigmas)
    ranks = excesses + (np.ptp(excesses) + 1) * np.add(~is_passed, is_failed, dtype=int)
    worst_ranks = np.full(len(part_sigmas), -np.inf)
    np.maximum.at(worst_ranks, defects.part_ids, ranks)
    flagged = np.flatnonzero(~is_passed)
    results = [ProfileResult(math.nan, math.nan, "edge_missing")] * len(part_sigmas)
    for index in np.flatnonzero((ranks == worst_ranks[defects.part_ids]) & np.isfinite(sigmas)):
        part_id, value, limit, position, kind, _ = (field[index].item() for field in defects)
        name = DEFECT_NAMES[kind]
        size, sigma, status = (
            (value, float(sigmas[index]), "ok") if has_size[index] else (math.nan, math.nan, name)
        )
        flagged_points = defects.positions[flagged[defects.part_ids[flagged] == part_id]]
        results[part_id] = ProfileResult(size, sigma, status, limit, name, position, flagged_points)
    return results


def check_profiles(
    profile: Profile, zone: ToleranceZone, objects: ObjectSet, placements: Sequence[Placement]
) -> list[ProfileResult]:
    """Returns the worst deviation of each of `placements`, which share no object."""
    if not placements:
        return []
    comparison = Comparison(profile, zone, objects, placements)
    groups = [
        comparison.measure_edges(),
        comparison.find_hidden_cracks(),
        comparison.measure_unmatched_template(),
        *comparison.measure_contours(),
    ]
    if objects.optics.body.edges != "top":  # a top face is expected to have shading
        groups += measure_faint_defects(comparison)
    defects = Defects(*map(np.concatenate, zip(*groups, strict=True)))
    sigmas = objects.compute_sigmas([placement.object_indices for placement in placements])
    results = _select_worst(_apply_margins(defects, zone, sigmas), sigmas)
    pairs = zip(results, comparison.split_edge_deviations(), strict=True)
    return [result._replace(edges=edges) for result, edges in pairs]
