import dataclasses

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.boards.numbering import (
    match_numbering_between_cameras,
    match_numbering_by_print_error,
)
from planar_jax.boards.patterns import Board, GridPoints
from planar_jax.simulation import rig
from tests.planar_jax.rigs import simulate_observations


def rotate_randomly(observations, rotations=(0, 2)):
    rng = np.random.default_rng(3)
    results = []
    for observation in observations:
        grid = observation.grid.rotate_indices(rng.choice(rotations))
        grid = dataclasses.replace(grid, ambiguous_rotations=rotations)
        results.append(dataclasses.replace(observation, grid=grid))
    return results


def compare_numbering(observations, originals, rotation=0):
    """Returns whether each observation, after `rotation`, has its original's point order."""
    return [
        np.array_equal(observation.grid.rotate_indices(rotation).pixels, original.grid.pixels)
        for observation, original in zip(observations, originals, strict=True)
    ]


@pytest.mark.parametrize(("size", "rotations"), [((8, 6), (0, 2)), ((7, 7), (0, 1, 2, 3))])
def test_print_errors_resolve_a_symmetric_boards_rotation(size, rotations):
    originals = simulate_observations(printed_board=rig.PrintedBoard(Board("dots", size)))
    matched = match_numbering_by_print_error(rotate_randomly(originals, rotations))
    assert any(all(compare_numbering(matched, originals, rotation)) for rotation in rotations)


def test_numbering_matches_an_inverted_camera_or_raises_if_undetermined():
    left = simulate_observations(camera_name="left")
    right = [
        dataclasses.replace(view, grid=GridPoints(view.grid.indices, 2000 - view.grid.pixels))
        for view in simulate_observations(camera=rig.Camera(2, -20), camera_name="right")
    ]
    matched = match_numbering_between_cameras(rotate_randomly(left + right))
    is_unrotated = compare_numbering(matched, left + right)
    assert is_unrotated[:8] == is_unrotated[8:]
    assert set(is_unrotated) == {False, True}
    with pytest.raises(InputError, match="camera right: the board looks the same when turned"):
        match_numbering_between_cameras(rotate_randomly([left[0], right[0]]))
    with pytest.raises(InputError, match="camera right: no position of the board is shared"):
        match_numbering_between_cameras([left[0], right[1]])
