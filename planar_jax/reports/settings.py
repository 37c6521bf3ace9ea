"""Lists the settings that a plan's verdicts rest on, and says which of them are defaults."""

from planar_jax.gauging.optics import DEFAULT_RELATIVE_HEIGHT_SIGMA, Body, Station
from planar_jax.gauging.plans import Plan
from planar_jax.reports.accuracy import describe_scale


def _describe_thickness(body: Body) -> str:
    if body.height_mm is None:
        return "not stated, so no perspective is corrected"
    if body.height_sigma_mm is not None:
        return f"{body.height_mm:g} ± {body.height_sigma_mm:g} mm, from the plan"
    text = f"{body.height_mm:g} mm, from the plan"
    if body.height_mm:
        text += f"; its standard deviation is the default, {DEFAULT_RELATIVE_HEIGHT_SIGMA:.0%}"
    return text


def _describe_profile_tolerance(plan: Plan) -> str:
    if plan.profile.tolerance:
        return f"{plan.profile.tolerance:g} {plan.unit}, from the plan"
    if plan.profile_tolerance:
        return f"{plan.profile_tolerance:g} {plan.unit} by default, the median of the features'"
    return "none, so only a deviation beyond the default search range is judged"


def list_settings(plan: Plan, station: Station) -> list[tuple[str, str]]:
    """Returns each setting's name, and its value with the origin of that value."""
    settings = [
        ("Profile tolerance", _describe_profile_tolerance(plan)),
        ("Edges", f"{plan.body.edges}, from the plan" if plan.body.edges else "dark by default"),
    ]
    if plan.profile.dust_size:
        settings.append(("Ignored specks", f"up to {plan.profile.dust_size:g} {plan.unit}"))
    if station.calibration:
        settings.append(("Thickness", _describe_thickness(plan.body)))
        settings.append(("Scale", describe_scale(station.calibration)))
    return settings
