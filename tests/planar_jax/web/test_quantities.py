"""The forms in which numbers may be typed."""

import pytest

from metrology_core.errors import InputError
from planar_jax.web import quantities


@pytest.mark.parametrize(
    "text", ["0.05", "+/-0.05", "+-0.05", "± 0,05", "0.05 mm", "0,05", ".05MM", "50 µm", "5e-2"]
)
def test_symmetric_tolerance_forms(text):
    assert quantities.parse_symmetric_tolerance("box", text, "mm") == 0.05


@pytest.mark.parametrize(
    ("text", "expected"),
    [("+0.1/-0.02", (-0.02, 0.1)), ("+0,1 -0", (0, 0.1)), ("+20/-10 um", (-0.01, 0.02))],
)
def test_deviation_pair_forms(text, expected):
    assert quantities.parse_tolerance("box", text, "mm")[:2] == expected


@pytest.mark.parametrize(
    "text", ["0.o2", "0.0o", "0.05 deg", "1.2.3", "+/-", "-0.05", "+0.05", "nan", "1e99", "0 05"]
)
def test_malformed_tolerance_is_refused(text):
    with pytest.raises(InputError, match="box: "):
        quantities.parse_tolerance("box", text, "mm")
