"""The commands that edit names, limits and settings. None of them changes the nominal geometry."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

from metrology_core.errors import InputError
from planar_jax.gauging.plans import Plan
from planar_jax.gauging.tolerancing.characteristics import Characteristic
from planar_jax.web import datum_labels, quantities
from planar_jax.web.document import Document

_MAX_NAME_LENGTH = 100

type FeatureField = Literal[
    "name", "nominal", "tolerance", "lower", "upper", "datums", "mmc", "lmc", "standard"
]
type ProfileField = Literal["tolerance", "dust_size", "ignore_markings", "either_side"]


def _replace_characteristics(
    document: Document, characteristics: Mapping[str, Characteristic]
) -> Document:
    plan = dataclasses.replace(document.require_plan(), characteristics=characteristics)
    return document.replace_plan(plan)


def _rename_feature(document: Document, feature_id: str, text: str) -> Document:
    plan = document.require_plan()
    feature = document.require_feature(feature_id)
    new_name = " ".join(text.split())
    if not (0 < len(new_name) <= _MAX_NAME_LENGTH and new_name.isprintable()):
        hint = f"Type 1 to {_MAX_NAME_LENGTH} printable characters"
        raise InputError(feature.name, f"{new_name!r:.60} is not a name", hint)
    if new_name != feature.name and new_name in plan.limits_by_name:
        raise InputError(feature.name, f"the name {new_name!r} is in use", "Type another")
    characteristics = {
        new_name if name == feature.name else name: characteristic
        for name, characteristic in plan.characteristics.items()
    }
    document = document.replace_feature(feature_id, feature._replace(name=new_name))
    return _replace_characteristics(document, characteristics)


def _require_nominal(name: str, characteristic: Characteristic) -> float:
    if characteristic.nominal is None:
        raise InputError(name, "deviations need a nominal", "Type the nominal first")
    return characteristic.nominal


def _set_tolerance(
    name: str, characteristic: Characteristic, text: str, unit: str
) -> Characteristic:
    tolerance = quantities.parse_tolerance(name, text, unit)
    if tolerance is None:
        if characteristic.tolerance is None and characteristic.ideal_is_zero:
            return dataclasses.replace(characteristic, upper=None)  # shown as the tolerance
        return dataclasses.replace(characteristic, tolerance=None)
    if tolerance.is_bilateral and characteristic.ideal_is_zero and not characteristic.nominal:
        reason = f"the tolerance of {characteristic.measurement} is the whole width of its zone"
        raise InputError(name, reason, "Type that width, with no ±")
    if tolerance.lower == -tolerance.upper:
        return dataclasses.replace(
            characteristic, tolerance=tolerance.upper, lower=None, upper=None
        )
    nominal = _require_nominal(name, characteristic)
    return dataclasses.replace(
        characteristic,
        tolerance=None,
        lower=quantities.add_deviation(nominal, tolerance.lower),
        upper=quantities.add_deviation(nominal, tolerance.upper),
    )


def _set_limit(
    name: str, characteristic: Characteristic, field: str, text: str, unit: str
) -> Characteristic:
    """Returns `characteristic` with one limit set. The other limit keeps its value."""
    value = quantities.parse_quantity(name, text, unit)
    if value is None and characteristic.tolerance is not None:
        return characteristic  # the box was empty already
    # Drawings write a deviation of 0 without a sign. As a size, 0 would remove the lower limit.
    if value is not None and (quantities.has_sign(text) or (not value and characteristic.nominal)):
        value = quantities.add_deviation(_require_nominal(name, characteristic), value)
    lower, upper = (
        quantities.add_deviation(limit, 0) if math.isfinite(limit) else None
        for limit in characteristic.limits
    )
    lower, upper = (value, upper) if field == "lower" else (lower, value)
    return dataclasses.replace(characteristic, tolerance=None, lower=lower, upper=upper)


def _set_nominal(name: str, characteristic: Characteristic, text: str, unit: str) -> Characteristic:
    nominal_text, tolerance_text = quantities.split_dimension(text)
    nominal = quantities.parse_quantity(name, nominal_text, unit)
    if nominal is not None and nominal < 0:
        raise InputError(name, f"the nominal {nominal:g} is negative", "Type the size")
    characteristic = dataclasses.replace(characteristic, nominal=nominal)
    if tolerance_text:
        return _set_tolerance(name, characteristic, tolerance_text, unit)
    return characteristic


def _set_field(plan: Plan, name: str, field: FeatureField, text: str) -> Characteristic:
    characteristic = plan.characteristics[name]
    modifiers = characteristic.modifiers
    unit = plan.get_unit(name)
    match field:
        case "nominal":
            return _set_nominal(name, characteristic, text, unit)
        case "tolerance":
            return _set_tolerance(name, characteristic, text, unit)
        case "lower" | "upper":
            return _set_limit(name, characteristic, field, text, unit)
        case "datums":
            datums = datum_labels.parse_frame(name, datum_labels.get_labels(plan), text)
            modifiers = dataclasses.replace(modifiers, datums=datums)
        case "standard":
            if text not in ("", "iso", "asme"):
                raise InputError(name, f"{text!r:.60} is not a standard", "Choose ISO or ASME")
            modifiers = dataclasses.replace(modifiers, standard=text)
        case "mmc" | "lmc":
            size = quantities.parse_quantity(name, text, unit)
            if size is not None and size <= 0:
                raise InputError(name, f"{size:g} is not a size", "Type the limit of size")
            sizes = {"mmc": modifiers.mmc, "lmc": modifiers.lmc} if size is None else {}
            sizes[field] = size
            modifiers = dataclasses.replace(modifiers, mmc=sizes.get("mmc"), lmc=sizes.get("lmc"))
    return dataclasses.replace(characteristic, modifiers=modifiers)


def edit_feature(document: Document, feature_id: str, field: FeatureField, text: str) -> Document:
    """Returns `document` with one field of a feature set to the typed `text`."""
    if field == "name":
        return _rename_feature(document, feature_id, text)
    feature = document.require_feature(feature_id)
    plan = document.require_plan()
    characteristic = _set_field(plan, feature.name, field, text)
    characteristic.check_definition(feature.name, plan.shapes)
    if field == "nominal":
        document = document.replace_feature(feature_id, feature._replace(nominal_source="typed"))
    if field == "datums":  # a derived label would otherwise depend on the order of use
        labels = datum_labels.get_labels(plan)
        document = document.replace_plan(dataclasses.replace(plan, datum_labels=labels))
    return _replace_characteristics(
        document, {**plan.characteristics, feature.name: characteristic}
    )


def delete_feature(document: Document, feature_id: str) -> Document:
    name = document.require_feature(feature_id).name
    characteristics = dict(document.require_plan().characteristics)
    del characteristics[name]
    return _replace_characteristics(document, characteristics)


def edit_profile(document: Document, field: ProfileField, text: str) -> Document:
    """Returns `document` with one setting of the profile check. A switch is on unless empty."""
    plan = document.require_plan()
    profile = plan.profile
    match field:
        case "tolerance":
            tolerance = quantities.parse_symmetric_tolerance("Profile tolerance", text, plan.unit)
            profile = dataclasses.replace(profile, tolerance=tolerance)
        case "dust_size":
            dust_size = quantities.parse_quantity("Dust size", text, plan.unit) or 0.0
            if dust_size < 0:
                raise InputError("Dust size", f"{dust_size:g} is not a length", "Type 0 or more")
            profile = dataclasses.replace(profile, dust_size=dust_size)
        case "ignore_markings":
            profile = dataclasses.replace(profile, ignore_markings=bool(text))
        case "either_side":
            plan = dataclasses.replace(plan, either_side=bool(text))
    return document.replace_plan(dataclasses.replace(plan, profile=profile))
