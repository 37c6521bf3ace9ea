"""Dead lamps, swapped lamps and motion, injected into captures of glossy studs."""

import numpy as np
import pytest

from benchmarks.station.capture_faults import draw_stud_mask, shift_photos
from diss_jax.photometry import captures
from diss_jax.photometry.stereo import Stereo
from diss_jax.simulation import meshes, render, scenes
from tests.helpers import SHARED_DATA_DIRECTORY

STEREO = Stereo(render.LIGHTS, "least_squares")


@pytest.fixture(scope="module")
def photos():
    rng = np.random.default_rng(3)
    capture = render.render_capture(rng, meshes.build_stud("S"), scenes.Camera(), range(8))
    return np.rint(255 * capture.photos).astype(np.uint8)


def describe_faults(photos):
    return [fault.description for fault in STEREO.solve_capture(photos).faults]


def test_sound_glossy_capture_has_no_fault_and_keeps_equal_lamps(photos):
    capture = STEREO.solve_capture(photos)
    assert not capture.faults
    np.testing.assert_allclose(capture.photos, photos / 255, atol=1e-6)


@pytest.mark.parametrize("ambient_fraction", [0, 0.3])
def test_dead_lamps_are_named(photos, ambient_fraction):
    is_alive = np.isin(range(8), (1, 6), invert=True)[:, None, None]
    faulty = np.uint8(0.7 * photos * is_alive + ambient_fraction * photos.mean(axis=0))
    assert describe_faults(faulty) == [f"the lamp of photo {number} is dead" for number in (2, 7)]


@pytest.mark.parametrize(("first", "second"), [(0, 1), (0, 4), (2, 6), (5, 7)])
def test_swapped_lamps_are_named(photos, first, second):
    faulty = photos.copy()
    faulty[[first, second]] = photos[[second, first]]
    expected = f"the lamps of photo {first + 1} and photo {second + 1} are swapped"
    assert describe_faults(faulty) == [expected]


@pytest.mark.parametrize(
    ("indices", "shift_px", "expected"),
    [
        (range(3, 8), 2 + 0j, "by about 2 px between photo 3 and photo 4"),
        (range(6, 8), 14j, "by about 14 px between photo 6 and photo 7"),
        ([4], 3 + 4j, "by about 5 px in photo 5"),
    ],
)
def test_motion_of_the_whole_scene_is_named(photos, indices, shift_px, expected):
    (description,) = describe_faults(shift_photos(photos, indices, shift_px))
    assert description.endswith(expected)


@pytest.mark.shared_data
@pytest.mark.parametrize("first_index", [2, 4, 7])
@pytest.mark.parametrize("shift_px", [6 + 0j, 5j])
def test_one_moving_stud_of_a_panel_is_located(first_index, shift_px):
    directory = SHARED_DATA_DIRECTORY / "studs/panels"
    stereo = Stereo.of_files(directory / "lights_a.txt", "least_squares")
    panel = np.array(list(captures.read_photos(captures.photos_in(directory / "parts/00/a"))))
    points_px = np.array([[194.7, 227.3], [194.8, 196.6]])
    mask = draw_stud_mask(panel.shape[1:], points_px)
    (fault,) = stereo.solve_capture(
        shift_photos(panel, range(first_index, 8), shift_px, mask)
    ).faults
    assert fault.kind == "motion"
    assert fault.region.crop(mask).mean() > 0.4
