import pytest

from metrology_core.errors import InputError
from planar_jax.boards.patterns import Board


@pytest.mark.parametrize(
    "spec",
    [
        "chessboard",
        "dots:20x15",
        "asymmetric_dots:4x11",
        "charuco:5x7:DICT_6X6_250",
        "charuco:5x7:DICT_6X6_250:48",
    ],
)
def test_board_spec_round_trips_case_insensitively(spec):
    assert str(Board.parse(spec.swapcase())) == spec


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "chess",
        "dots:2x9",
        "charuco",
        "charuco:5x7",
        "charuco:5x7:DICT_X",
        "dots:9x6:DICT_4X4_50",
        "dots:9999x9",
        "asymmetric_dots",
    ],
)
def test_invalid_board_spec_raises(spec):
    with pytest.raises(InputError, match="--board"):
        Board.parse(spec)
