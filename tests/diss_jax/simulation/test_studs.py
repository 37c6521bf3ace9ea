"""The stud meshes, the renderer and the STL reader."""

import numpy as np
import pytest
import trimesh

from diss_jax import configs, photometry
from diss_jax.photometry.solver import solve_normals
from diss_jax.simulation import meshes, render
from diss_jax.simulation.scenes import Camera, sample_scene
from diss_jax.simulation.stl import read_stl
from metrology_core.errors import InputError
from metrology_core.images import convert_to_uint16, read_image
from tests.fuzzing import fuzz_reader
from tests.helpers import SHARED_DATA_DIRECTORY, render_blob

BOX_MESH = trimesh.creation.box([2.5, 3.5, 4.5])
ASCII_STL = BOX_MESH.export(file_type="stl_ascii")
BINARY_STL = BOX_MESH.export(file_type="stl")


def render_stud(stud, seed, light_indices=range(8)):
    return render.render_capture(np.random.default_rng(seed), stud, Camera(), light_indices)


def solve_least_squares(photos):
    return solve_normals(photos, render.LIGHTS, "least_squares")[0]


def test_least_squares_recovers_lambertian_normals():
    normals = np.random.default_rng(0).normal((0, 0, 1), 0.2, (4, 5, 3))
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    photos = 0.6 * np.einsum("hwi,li->lhw", normals, render.LIGHTS)
    np.testing.assert_allclose(solve_least_squares(photos), normals, atol=1e-5)


def test_rays_project_to_their_pixel_centres():
    camera = Camera(size_px=6)
    expected_px = np.stack(np.meshgrid(np.arange(6), np.arange(6)), axis=-1)
    projected_px = camera.project_points(250 * camera.compute_rays(1))
    np.testing.assert_allclose(projected_px, expected_px, atol=1e-4)


@pytest.mark.parametrize("stud_type", configs.STUD_TYPES)
def test_sampled_studs_are_inside_the_frame_and_point_up(stud_type):
    stud = meshes.build_stud(stud_type)
    camera = Camera()
    assert stud.mesh.volume > 0  # face normals point outwards
    scenes = [sample_scene(np.random.default_rng(seed), stud, camera) for seed in range(30)]
    points_px = camera.project_points(np.array([scene.points_mm for scene in scenes]))
    assert points_px.min() > 5 and points_px.max() < 122
    assert (points_px[:, 1, 1] < points_px[:, 0, 1]).all()
    assert points_px.std(axis=0).min() > 8


def test_custom_mesh_renders_at_its_keypoint_with_x_right_and_y_up():
    sphere = trimesh.creation.icosphere(4, radius=5).apply_translation((0, 0, 5))
    capture = render_stud(meshes.Stud(sphere, np.array([[0.0, 0, 5]])), seed=1)
    normals = solve_least_squares(capture.photos)
    x, y = np.round(capture.points_px[0]).astype(int)
    assert normals[y, x, 2] > 0.97
    assert normals[y, x + 10, 0] > 0.3 > -0.3 > normals[y, x - 10, 0]
    assert normals[y - 10, x, 1] > 0.3 > -0.3 > normals[y + 10, x, 1]


def test_shadow_points_away_from_the_light():
    capture = render_stud(meshes.build_stud("S"), seed=2, light_indices=[0, 4])
    right_lit, left_lit = capture.photos / np.median(capture.photos, axis=(1, 2), keepdims=True)
    x_offsets_px = np.arange(128) - capture.points_px[0, 0]
    assert np.average(x_offsets_px, weights=(right_lit < 0.3).sum(axis=0)) < -5
    assert np.average(x_offsets_px, weights=(left_lit < 0.3).sum(axis=0)) > 5


def test_input_kind_detection_separates_rendered_normal_maps_from_photos():
    capture = render_stud(meshes.build_stud("B"), seed=0)
    normal_map = photometry.encode_normals(solve_least_squares(capture.photos))
    masked_map = normal_map * (render_blob(128, 128, (64, 64)) > 0.1)[..., None]
    photo = np.dstack([capture.photos[0]] * 3)
    unit_length_grey = np.full((9, 9, 3), (1 + 3**-0.5) / 2)
    images = [normal_map, masked_map, photo, photo * (1, 0.7, 0.4), unit_length_grey]
    kinds = [photometry.detect_input_kind(convert_to_uint16(image)) for image in images]
    assert kinds == ["normals", "normals", "photos", "photos", "photos"]


@pytest.mark.shared_data
def test_input_kind_detection_separates_real_photos_from_normal_maps():
    def detect_kinds(paths):
        return {photometry.detect_input_kind(read_image(path)) for path in paths}

    map_paths = (SHARED_DATA_DIRECTORY / "studs/threaded/train/normals").glob("*.png")
    photo_paths = [
        *SHARED_DATA_DIRECTORY.glob("keypoints/label-formats/**/*.jpg"),
        *SHARED_DATA_DIRECTORY.glob("keypoints/psm*/*/*"),
    ]
    assert detect_kinds(map_paths) == {"normals"}
    assert detect_kinds(path for path in photo_paths if path.suffix != ".txt") == {"photos"}


@pytest.mark.parametrize(
    "content",
    [
        b"solid " + BINARY_STL[6:],
        ASCII_STL.upper().replace("\n", "\r\n").encode("utf-8-sig"),
        ASCII_STL.replace(".", ",").encode("utf-16"),
        ASCII_STL.replace("solid", "solid 스터드", 1).encode("cp949"),
    ],
    ids=["binary", "upper_case", "decimal_commas", "cp949"],
)
def test_stl_is_read_in_any_encoding_and_rejected_if_truncated(tmp_path, content):
    path = tmp_path / "a.stl"
    path.write_bytes(content)
    np.testing.assert_allclose(read_stl(path).triangles, BOX_MESH.triangles)
    for truncated in (content[:-100], content + content[:-100]):
        path.write_bytes(truncated)
        with pytest.raises(InputError, match="damaged"):
            read_stl(path)


@pytest.mark.parametrize("content", [BINARY_STL, ASCII_STL.encode()], ids=["binary", "ascii"])
def test_fuzzed_stl_is_read_or_raises_input_error(tmp_path, content):
    def check_mesh(path):
        assert np.isfinite(read_stl(path).bounds).all()

    (tmp_path / "a.stl").write_bytes(content)
    fuzz_reader(tmp_path / "a.stl", check_mesh)
