"""Describes each part that did not pass, with its values, its limits and a picture."""

from collections.abc import Sequence
from pathlib import Path

from metrology_core.measurement import verdicts
from metrology_core.reporting.drawing import draw_detail
from metrology_core.reporting.records import PICTURE_SIDE_PX, Check, Finding, format_limits
from planar_jax.gauging.optics import MeasurementImage
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME
from planar_jax.reports import overlays

_FLAGGED_VERDICTS = verdicts.FAIL, verdicts.CANNOT_TELL


def _build_check(plan: Plan, result: InspectionResult, name: str) -> Check:
    reading, unit = result.readings[name], plan.get_unit(name)
    value = overlays.format_estimate(reading, unit)
    limits = format_limits(*plan.limits_by_name[name], unit)
    if name != PROFILE_NAME or not result.profile:
        return Check(name, value, limits, reading.verdict)
    if result.profile.defect and result.profile.defect != reading.status:
        value += f", {result.profile.defect.replace('_', ' ')}"
    if reading.status == "ok":  # a feature's tolerance may widen the zone at its edge
        limits = format_limits(plan.limits_by_name[name][0], round(result.profile.limit, 6), unit)
    if not plan.profile.tolerance and limits != "none":
        limits += ", by default"
    return Check(name, value, limits, reading.verdict)


def _list_checks(plan: Plan, result: InspectionResult) -> list[Check]:
    """Returns the failures, then the undecided values; or one row if nothing was measured."""
    if result.pose is None:
        return [Check("all", result.failure_reason, "", result.verdict)]
    return [
        _build_check(plan, result, name)
        for verdict in _FLAGGED_VERDICTS
        for name, reading in result.readings.items()
        if reading.verdict == verdict
    ]


def build_findings(
    photo: Path,
    plan: Plan,
    results: Sequence[InspectionResult],
    shot: MeasurementImage | None = None,
    overlay_link: Path | None = None,
) -> list[Finding]:
    """Returns a finding for each of a photo's `results` that did not pass.

    Without a `shot`, as for an unreadable photo, the findings have no picture.
    """
    findings = []
    for result in results:
        if result.verdict not in _FLAGGED_VERDICTS:
            continue
        subject = str(photo)
        if result.detection and len(results) > 1:
            subject += (
                f", {'part' if result.detection.pose else 'object'} {result.detection.number}"
            )
        picture = None
        if shot:
            marks = overlays.build_finding_marks(shot.optics, plan, result)
            picture = draw_detail(shot.image, marks, PICTURE_SIDE_PX)
        checks = _list_checks(plan, result)
        findings.append(Finding(subject, result.verdict, checks, picture, overlay_link))
    return findings
