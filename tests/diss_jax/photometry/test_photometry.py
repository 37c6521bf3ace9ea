"""Photometric stereo, light files, and the commands `normals` and `lights`."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from benchmarks.station.normals import (
    compute_angles_deg,
    compute_light_errors_deg,
    evaluate_on_diligent,
    evaluate_on_studs,
)
from diss_jax.geometry import Region
from diss_jax.inspection.demo import render_mirror_ball
from diss_jax.photometry import captures
from diss_jax.photometry.lights import read_intensity_table, read_lights, write_lights
from diss_jax.photometry.manifest import load_recorded_stereo
from diss_jax.photometry.solver import METHODS, solve_normals
from diss_jax.photometry.stereo import Stereo
from diss_jax.simulation.render import LIGHTS
from metrology_core.errors import InputError
from metrology_core.images import convert_to_uint16, convert_to_unit_range, read_image
from tests.diss_jax.image_encodings import ENCODINGS, reencode_images
from tests.fuzzing import fuzz_reader
from tests.helpers import SHARED_DATA_DIRECTORY, run_command, save_image

REAL_DATA_DIRECTORY = SHARED_DATA_DIRECTORY / "keypoints"
Y, X = np.indices((60, 81))
HEIGHTS = 9 * np.exp(-((X - 35) ** 2 / 500 + (Y - 28) ** 2 / 200))
NORMALS = np.dstack([-np.gradient(HEIGHTS, axis=1), np.gradient(HEIGHTS, axis=0), 1 + 0 * X])
NORMALS /= np.linalg.norm(NORMALS, axis=-1, keepdims=True)
PHOTOS = 0.5 * (NORMALS @ LIGHTS.T).transpose(2, 0, 1)


@pytest.fixture
def lights_path(tmp_path):
    write_lights(tmp_path / "lights.txt", LIGHTS)
    return tmp_path / "lights.txt"


def save_photos(directory, photos, names=None):
    for name, photo in zip(names or range(len(photos)), photos, strict=True):
        image = photo if photo.dtype == np.uint8 else convert_to_uint16(photo)
        save_image(directory / f"{name}.png", image)
    return directory


def run_normals(lights_path, *arguments, output_name="n.npy"):
    output_path = lights_path.parent / output_name
    return run_command("normals", f"--lights={lights_path}", f"--out={output_path}", *arguments)


def compute_mean_error_deg(directory):
    """Returns the mean angle between `NORMALS` and the default output of `run_normals`."""
    return compute_angles_deg(np.load(directory / "n.npy"), NORMALS).mean()


def snapshot_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("light_count", [3, 4, 40])
def test_lambertian_surface_is_solved_exactly_and_black_pixel_is_zero(method, light_count):
    lights = np.random.default_rng(light_count).normal([0, 0, 3], [0.9, 0.9, 0], (light_count, 3))
    lights /= np.linalg.norm(lights, axis=1, keepdims=True)
    photos = np.tile(0.5 * (NORMALS @ lights.T).transpose(2, 0, 1), (1, 3, 2))
    photos[:, 0, 0] = 0
    normals, albedo = solve_normals(photos, lights, method)
    assert not normals[0, 0].any()
    assert np.abs(normals[60:120, 81:] - NORMALS).max() < 2e-3
    assert albedo[1:] == pytest.approx(0.5, abs=2e-3)


def test_robust_method_rejects_a_shadow_and_a_highlight():
    photos = PHOTOS * np.array([1, 1, 0.1, 1, 1, 2.2, 1, 1])[:, None, None]
    robust_deg, least_squares_deg = (
        compute_angles_deg(solve_normals(photos, LIGHTS, method)[0], NORMALS).mean()
        for method in METHODS
    )
    assert robust_deg < 0.5
    assert least_squares_deg > 20


def test_robust_method_beats_least_squares_on_rendered_studs():
    robust_deg, least_squares_deg = evaluate_on_studs(10)
    assert robust_deg < 0.7 * least_squares_deg


def test_16_bit_photos_are_read_in_natural_order_without_auxiliary_files(lights_path, tmp_path):
    names = [f"light{index}" for index in (1, 2, 3, 9, 10, 11, 20, 100)]
    capture = save_photos(tmp_path / "capture", PHOTOS / 300, names)
    save_image(capture / "part.mask.png", np.uint8(255 * (X > 9)))
    (capture / "Thumbs.db").write_text("x")
    assert run_normals(lights_path, capture) == 0
    assert compute_mean_error_deg(tmp_path) < 0.5
    manifest = json.loads((tmp_path / "n.npy.normals.json").read_text())
    assert manifest["axes"].startswith("x right, y up")
    overlay_names = {path.name for path in (tmp_path / "n-overlays").iterdir()}
    assert overlay_names == {"n-albedo.png", "n-preview.jpg"}
    assert run_normals(lights_path, f"--mask={capture}/part.mask.png", capture) == 0
    assert (np.load(tmp_path / "n.npy").any(axis=-1) == (X > 9)).all()


def test_coloured_lights_dark_frame_and_gamma_are_corrected(lights_path, tmp_path):
    colours = np.random.default_rng(0).uniform(0.5, 1.3, (8, 3))
    np.savetxt(tmp_path / "intensities.txt", colours)
    dark = np.dstack([0.1 + 0.001 * X] * 3)
    linear_photos = PHOTOS[..., None] * colours[:, None, None] * [1, 0.8, 0.6] + dark
    capture = save_photos(tmp_path / "capture", linear_photos ** (1 / 2.2))
    save_photos(tmp_path, [dark ** (1 / 2.2)], ["dark"])
    flags = {
        f"--intensities={tmp_path}/intensities.txt",
        f"--dark={tmp_path}/dark.png",
        "--gamma=2.2",
    }
    assert run_normals(lights_path, *flags, capture) == 0
    assert compute_mean_error_deg(tmp_path) < 0.1
    for omitted_flag in flags:
        run_normals(lights_path, *(flags - {omitted_flag}), capture)
        is_solved_for = omitted_flag.startswith("--intensities")
        assert (compute_mean_error_deg(tmp_path) < 0.1) == is_solved_for
        assert is_solved_for or compute_mean_error_deg(tmp_path) > 1.5


def test_flat_field_corrects_falloff_and_unequal_lights_in_any_region(lights_path, tmp_path):
    offsets = LIGHTS[:, 0, None, None] * (X - 40) - LIGHTS[:, 1, None, None] * (Y - 30)
    falloff = (1 + offsets / 90) * np.linspace(0.7, 1.2, 8)[:, None, None]
    capture = save_photos(tmp_path / "capture", PHOTOS * falloff)
    flat_capture = save_photos(tmp_path / "card", 0.4 * falloff)
    run_normals(lights_path, capture)
    assert compute_mean_error_deg(tmp_path) > 8
    assert run_normals(lights_path, f"--flat={flat_capture}", capture) == 0
    assert compute_mean_error_deg(tmp_path) < 0.2
    stereo = load_recorded_stereo(tmp_path / "n.npy")
    region = Region("a", 31, 7, 40, 33)
    (surface,) = stereo.read(captures.photos_in(capture), [region])
    assert np.abs(surface.normals - region.crop(np.load(tmp_path / "n.npy"))).max() < 2e-3


def test_batch_continues_after_capture_with_wrong_photo_count(lights_path, tmp_path, capsys):
    save_photos(tmp_path / "all/a.1", PHOTOS)
    save_photos(tmp_path / "all/b", PHOTOS[:7])
    for _ in range(2):  # the second run must not treat the first run's maps as a capture
        assert run_normals(lights_path, tmp_path / "all", output_name="all/maps") == 1
        assert capsys.readouterr().err.count("photos, and there are 8 lights") == 1
    image = read_image(tmp_path / "all/maps/a.1.png")
    assert image.dtype == np.uint16
    assert np.abs(2 * convert_to_unit_range(image) - 1 - NORMALS).max() < 1e-3
    assert load_recorded_stereo(tmp_path / "all/maps/a.1.png").method == "robust"
    assert run_normals(lights_path, tmp_path / "all/b") == 2
    assert run_normals(lights_path, tmp_path / "all/a.1", output_name="all/b/0.png") == 2


def test_only_maps_in_the_manifest_are_replaced(lights_path, tmp_path, capsys):
    for name in "abc":
        save_photos(tmp_path / name, PHOTOS)
    save_photos(tmp_path / "maps", PHOTOS[:1], ["b"])
    for name in "aca":
        assert run_normals(lights_path, tmp_path / name, output_name="maps") == 0
    assert json.loads((tmp_path / "maps/normals.json").read_text())["maps"] == ["a.png", "c.png"]
    snapshot = snapshot_files(tmp_path)
    assert run_normals(lights_path, tmp_path / "b", output_name="maps") == 2
    assert snapshot_files(tmp_path) == snapshot
    assert "normals did not make it" in capsys.readouterr().err


def test_manifest_never_covers_maps_with_different_settings(lights_path, tmp_path, capsys):
    capture_a = save_photos(tmp_path / "a", PHOTOS)
    capture_b = save_photos(tmp_path / "b", PHOTOS)
    assert run_normals(lights_path, capture_a, capture_b, output_name="maps") == 0
    (capture_b / "7.png").unlink()
    np.savetxt(tmp_path / "six.txt", LIGHTS[:6])
    snapshot = snapshot_files(tmp_path)
    assert run_normals(tmp_path / "six.txt", capture_a, capture_b, output_name="maps") == 2
    assert snapshot_files(tmp_path) == snapshot
    for paths in ([capture_a], [capture_a, capture_b]):  # b is omitted, and then rejected
        assert run_normals(lights_path, "--gamma=2", *paths, output_name="maps") == 2
        assert "b.png, have other settings" in capsys.readouterr().err
        assert snapshot_files(tmp_path) == snapshot
    (tmp_path / "maps/b.png").unlink()
    assert run_normals(lights_path, "--gamma=2", capture_a, output_name="maps") == 0
    assert load_recorded_stereo(tmp_path / "maps/a.png").gamma == 2


def test_mirrored_axes_are_detected_and_converted(lights_path, tmp_path, capsys):
    capture = save_photos(tmp_path / "capture", PHOTOS)
    np.savetxt(lights_path, LIGHTS * [1, -1, 1])
    assert run_normals(lights_path, capture, output_name="down.png") == 1
    assert "--axes" in capsys.readouterr().out
    assert run_normals(lights_path, "--axes=x,-y,z", capture) == 0
    assert compute_mean_error_deg(tmp_path) < 0.1
    output_flag = f"--out={tmp_path}/n.npy"
    assert run_command("normals", "--axes=x,-y,z", output_flag, tmp_path / "down.png") == 0
    assert compute_mean_error_deg(tmp_path) < 0.5


@pytest.mark.parametrize(
    "text",
    [
        "3\n0.6 0 0.8\n-0.6  0\t0.8\n\n0 6e-1 0.8\n",
        "x,y,z\r\n0.6,0,0.8\r\n-0.6, 0, 0.8\r\n0,0.6,0.8\r\n,,\r\n",
        "Rig 2\nLight;X;Y;Z\n1;0,6;0;0,8\n2;-0,6;0;0,8\n3;0;0,6;0,8\n",
        "z,y,x,remark\n4,0,3,checked 2\n4,0,-3,\n4,3,0,new",
        "Lamp;X;Y;Z\n;mm;mm;mm\n1;30;0;40\n3;0;30;40\n2;-30 mm;0;40",
        "3\na.jpg 3 0 4 # left\nb.jpg -3 0 4\nc.jpg 0 3 4",
        "3\nC:\\My Rig\\1.png 3 0 4\nC:\\My Rig\\10.png 0 3 4\nC:\\My Rig\\2.png -3 0 4",
        'Measured 4 Jan 2027 at an elevation\ntop,"0,6",0,"0,8"\nfar left,-3,0,4\nback,0,3,4',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_light_file_dialects_give_the_same_directions(text, encoding, tmp_path):
    path = tmp_path / "lights.txt"
    path.write_bytes(text.encode(encoding))
    np.testing.assert_allclose(read_lights(path), [[0.6, 0, 0.8], [-0.6, 0, 0.8], [0, 0.6, 0.8]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0 1\n0 1 1", "there are 2 lights"),
        ("1 0 1\n0 0 1\n-1 0 1\n2 0.01 1", "lie in one plane"),
        ("1 0 -1\n0 1 -1\n-1 0 -1", "--axes=x,-y,-z"),
        ("4\n1 0 1\n0 1 1\n-1 0 1", "states 4 lights and has 3"),
        ("1 0 1\n0 1\n-1 0 1", "line 2: the line has 2 numbers"),
        ("1 0 1\n0 l 1\n-1 0 1", "line 2"),
        ("0.5 O 0.8\n0 1 1\n-1 0 1\n0 -1 1", "line 1: '0.5 O 0.8' is not"),
        ("a 0.5 O 0.8\nb 0 1 1\nc -1 0 1\nd 0 -1 1", "line 1"),
        ("led,azimuth,elevation,mm\n1,0,45,300\n2,90,60,300\n3,180,45,300", "columns are angles"),
        ("1,0,30\n2,90,60\n3,180,30\n4,270,60", "may be angles"),
        ("y x z\n1 0 1\n0 1 1\n-1 0 1", "columns are y, x, z"),
        ("1 0 1\n#DIV/0! 1 1\n-1 0 1\n0 -1 1", "line 2: '#DIV/0! 1 1' is not"),
        ("1 0 1\n0 0 0\n-1 0 1", "light 2 has no direction"),
    ],
)
def test_invalid_lights_are_rejected_with_reason(text, message, tmp_path):
    path = tmp_path / "lights.txt"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_lights(path)


@pytest.mark.parametrize(
    "summary",
    ["Total,0,0.6,2.4", "Mean,0,0.2,0.8\nTOTAL:,0,0.6,2.4", "Totaal,0,0.6,2.4", "Total,3,,"],
)
def test_summary_rows_are_not_lights(summary, tmp_path):
    path = tmp_path / "lights.csv"
    path.write_text(f"light,x,y,z\nright,0.6,0,0.8\nleft,-0.6,0,0.8\ntop,0,0.6,0.8\n{summary}")
    np.testing.assert_allclose(read_lights(path), [[0.6, 0, 0.8], [-0.6, 0, 0.8], [0, 0.6, 0.8]])


@pytest.mark.parametrize(
    ("template", "order", "exit_code"),
    [
        ("C:\\rig\\SHOT_{}.jpg", range(7, -1, -1), 0),
        ("ball_{}.jpg", range(8), 0),
        ("ball_{}.jpg", range(7, -1, -1), 2),
        ("shot_{}", range(7, -1, -1), 2),
    ],
)
def test_lights_are_reordered_only_by_the_photos_names(template, order, exit_code, tmp_path):
    capture = save_photos(tmp_path / "capture", PHOTOS, [f"shot_{index}" for index in range(8)])
    lines = (" ".join([template.format(index), *map(str, LIGHTS[index])]) for index in order)
    (tmp_path / "dome.lp").write_text("8\n" + "\n".join(lines))
    assert run_normals(tmp_path / "dome.lp", capture) == exit_code
    assert exit_code or compute_mean_error_deg(tmp_path) < 0.1


def test_intensity_count_must_match_light_count(tmp_path):
    path = tmp_path / "intensities.txt"
    path.write_text("1,5\n2\n0,5\n")
    assert read_intensity_table(path, 3).values[:, 1].tolist() == [1.5, 2, 0.5]
    with pytest.raises(InputError, match="3 lines for 4 lights"):
        read_intensity_table(path, 4)


def test_header_distinguishes_column_separator_from_decimal_comma(tmp_path):
    path = tmp_path / "intensities.txt"
    path.write_text("light,intensity\n1,100\n2,98\n3,103\n")
    assert read_intensity_table(path, 3).values[:, 0].tolist() == [100, 98, 103]
    path.write_text("1,100\n2,98\n3,103\n")
    with pytest.raises(InputError, match="'1,100' may be one number"):
        read_intensity_table(path, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("light,intensity\n1,\n2,\n3,", "line 2: a value is missing"),
        ("1,\n2,\n3,", "only the lights' numbers"),
        ("980\n1,200\n1,050", "thousands separators"),
        ("1\n0\n1", "range from 0 to 1"),
    ],
)
def test_implausible_intensities_are_rejected_with_reason(text, message, tmp_path):
    path = tmp_path / "intensities.txt"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_intensity_table(path, 3)


@pytest.mark.parametrize(
    "text",
    [
        "3\nc.jpg 3 0 4 # left\nb.jpg -3 0 4\na.jpg 0 3 4",
        "Rig 2\nLight;X;Y;Z\n1;0,6;0;0,8\n2;-0,6;0;0,8\n3;0;0,6;0,8\n",
        "light,intensity\n1,100\n2,98\n3,103\n",
    ],
)
def test_mutated_lights_and_intensities_are_read_or_rejected(text, tmp_path):
    def check_values(path):
        if "intensity" in text:
            assert np.isfinite(np.log(read_intensity_table(path, 3).values)).all()
        else:
            np.testing.assert_allclose(np.linalg.norm(read_lights(path), axis=1), 1)

    (tmp_path / "lights.txt").write_text(text)
    fuzz_reader(tmp_path / "lights.txt", check_values)


def test_mutated_manifest_is_read_or_rejected(lights_path, tmp_path):
    capture = save_photos(tmp_path / "capture", PHOTOS[:, :4, :4])
    intensities_path = tmp_path / "intensities.txt"
    intensities_path.write_text("1\n" * 8)
    dark_path = save_image(tmp_path / "dark.png", np.zeros((4, 4), np.uint16))
    flags = (f"--dark={dark_path}", f"--intensities={intensities_path}", "--method=least_squares")
    run_normals(lights_path, *flags, capture)

    def check_normals(_):
        if stereo := load_recorded_stereo(tmp_path / "n.npy"):
            assert np.isfinite(stereo.read(captures.photos_in(capture))[0].normals).all()

    fuzz_reader(tmp_path / "n.npy.normals.json", check_normals)


def test_12_bit_photos_need_matching_dark_and_unsaturated_flat(lights_path, tmp_path, capsys):
    def save_12_bit_photos(name, photos):
        for index, photo in enumerate(np.rint(4095 * np.clip(photos, 0, 1)).astype(np.uint16)):
            save_image(tmp_path / name / f"{index}.png", photo)
        return tmp_path / name

    ambient = 0.003 + 0 * X
    capture = save_12_bit_photos("capture", (PHOTOS / 20 + ambient) ** (1 / 2.2))
    dark_directory = save_12_bit_photos("dark", [ambient ** (1 / 2.2)])
    assert run_normals(lights_path, "--gamma=2.2", f"--dark={dark_directory}/0.png", capture) == 0
    assert compute_mean_error_deg(tmp_path) < 0.1
    dark_8_bit_path = save_image(tmp_path / "8.png", np.full(X.shape, 9, np.uint8))
    assert run_normals(lights_path, f"--dark={dark_8_bit_path}", capture) == 2
    assert "81 x 60, uint8, not the photos' 81 x 60, uint16" in capsys.readouterr().err
    saturated_capture = save_12_bit_photos("card", [0.8 + X / 300] * 8)
    assert run_normals(lights_path, f"--flat={saturated_capture}", capture) == 2
    assert "overexposed" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.3, 1, 3])
def test_lights_command_recovers_directions_at_any_ball_size(scale, tmp_path):
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    photos = [
        cv2.resize(photo, None, fx=scale, fy=scale, interpolation=interpolation)
        for photo in render_mirror_ball(np.random.default_rng(0))
    ]
    padded_photos = [np.pad(photo, ((0, 40), (70, 0)), "edge") for photo in photos]
    capture = save_photos(tmp_path / "ball", padded_photos)
    assert run_command("lights", f"--out={tmp_path}/lights.txt", capture) == 0
    errors_deg = compute_angles_deg(read_lights(tmp_path / "lights.txt"), LIGHTS)
    assert errors_deg.max() < (1.5 if scale < 1 else 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lights_and_normals_do_not_depend_on_image_encoding(encoding, lights_path, tmp_path):
    ball_photos = render_mirror_ball(np.random.default_rng(0))[:, ::2, ::2]
    originals = [
        save_photos(tmp_path / "ball", ball_photos),
        save_photos(tmp_path / "capture", np.uint8(400 * PHOTOS)),
    ]
    intensities_path = tmp_path / "intensities.txt"
    np.savetxt(intensities_path, np.random.default_rng(0).uniform(0.8, 1.2, (8, 3)))
    reencoded = [
        reencode_images(encoding, directory.iterdir(), tmp_path / "é" / directory.name)
        for directory in originals
    ]
    outputs = []
    for ball_capture, part_capture in (originals, reencoded):
        assert run_command("lights", f"--out={tmp_path}/estimated.txt", ball_capture) == 0
        assert run_normals(lights_path, f"--intensities={intensities_path}", part_capture) == 0
        outputs.append([read_lights(tmp_path / "estimated.txt"), np.load(tmp_path / "n.npy")])
    for expected, actual in zip(*outputs, strict=True):
        assert compute_angles_deg(expected, actual).mean() < (0.3 if encoding == "jpeg" else 0.03)


@pytest.mark.slow
def test_lights_least_squares_and_labels_do_not_import_jax(tmp_path):
    save_photos(tmp_path / "capture", render_mirror_ball(np.random.default_rng(0))[:, ::2, ::2])
    (tmp_path / "labels.csv").write_text("image,keypoint,x,y\ncapture/0.png,p,5,5")
    program = """
import sys
from diss_jax.main import parse_arguments
from metrology_core.cli.application import run_command
for line in sys.argv[1:]:
    assert run_command(parse_arguments(["", *line.split()])) < 2
assert not {"jax", "matplotlib"} & set(sys.modules)
"""
    command_lines = [
        "lights --out=lights.txt capture",
        "normals --lights=lights.txt --method=least_squares --out=n.npy capture",
        "labels --labels=labels.csv --out=labels.html",
    ]
    subprocess.run([sys.executable, "-c", program, *command_lines], cwd=tmp_path, check=True)


def test_12_bit_normal_map_is_converted(tmp_path):
    image = np.rint(4095 * (NORMALS * [1, -1, 1] + 1) / 2).astype(np.uint16)
    path = save_image(tmp_path / "down.tif", image)
    assert run_command("normals", "--axes=x,-y,z", f"--out={tmp_path}/n.npy", path) == 0
    assert np.abs(np.load(tmp_path / "n.npy") - NORMALS).max() < 1e-3


def test_undetectable_ball_needs_mask_and_missing_highlight_is_rejected(tmp_path, capsys):
    photos = render_mirror_ball(np.random.default_rng(0))
    output_flag = f"--out={tmp_path}/lights.txt"
    highlights_only = np.where(photos > 60, photos, 0).astype(np.uint8)
    capture = save_photos(tmp_path / "black", highlights_only)
    assert run_command("lights", output_flag, capture) == 2
    assert "--mask" in capsys.readouterr().err
    mask = cv2.circle(0 * photos[0], (200, 122), 90, 255, -1)
    mask_path = save_image(tmp_path / "mask.png", mask)
    assert run_command("lights", output_flag, f"--mask={mask_path}", capture) == 0
    assert compute_angles_deg(read_lights(tmp_path / "lights.txt"), LIGHTS).max() < 1
    save_image(mask_path, ~mask)
    assert run_command("lights", output_flag, f"--mask={mask_path}", capture) == 2
    photos[3] = np.median(photos, axis=0)
    assert run_command("lights", output_flag, save_photos(tmp_path / "off", photos)) == 2
    assert "3.png: the photo shows no highlight" in capsys.readouterr().err


def test_unequal_lamps_are_solved_for_alike_in_any_region():
    intensities = np.array([1, 0.5, 0.9, 0.4, 0.7, 1.1, 0.6, 0.8])
    photos = convert_to_uint16(PHOTOS * intensities[:, None, None])
    stereo = Stereo(LIGHTS)
    capture = stereo.solve_capture(photos)
    assert not capture.faults
    assert np.ptp(np.log(capture.solved_intensities / intensities)) < 0.005
    assert compute_angles_deg(capture.surface.normals, NORMALS).mean() < 0.1
    region = Region("a", 0, 0, 9, 9)
    (surface,) = stereo.surfaces(photos, [region])
    np.testing.assert_allclose(surface.normals, region.crop(capture.surface.normals), atol=1e-4)
    assert Stereo.from_json(stereo.to_json()).needs_intensities
    stored = {key: value for key, value in stereo.to_json().items() if key != "solves_intensities"}
    (surface,) = Stereo.from_json(stored).surfaces(photos)
    assert compute_angles_deg(surface.normals, NORMALS).mean() > 3


def test_flat_surface_leaves_intensities_undetermined():
    photos = np.tile(PHOTOS[:, 20:21, 25:26], (1, 40, 40)) * np.linspace(1, 1.5, 8)[:, None, None]
    assert Stereo(LIGHTS).solve_capture(convert_to_uint16(photos)).solved_intensities is None


def test_faulty_capture_is_named_and_needs_review(lights_path, tmp_path, capsys):
    capture = save_photos(tmp_path / "capture", PHOTOS[[0, 1, 5, 3, 4, 2, 6, 7]])
    assert run_normals(lights_path, capture) == 1
    assert "the lamps of 2.png and 5.png are swapped" in capsys.readouterr().err


@pytest.mark.shared_data
def test_solved_intensities_match_diligent_calibration():
    directory = REAL_DATA_DIRECTORY / "diligent-cat-8"
    solved_deg = evaluate_on_diligent(directory, has_intensities=False)
    np.testing.assert_allclose(solved_deg, evaluate_on_diligent(directory), atol=0.3)


@pytest.mark.shared_data
def test_least_squares_matches_published_diligent_error_and_robust_beats_it():
    robust_deg, least_squares_deg = evaluate_on_diligent(REAL_DATA_DIRECTORY / "diligent-ball")
    assert robust_deg <= 2.0
    assert least_squares_deg == pytest.approx(4.10, abs=0.2)
    assert evaluate_on_diligent(REAL_DATA_DIRECTORY / "diligent-cat-8")[0] <= 8.0


@pytest.mark.shared_data
def test_lights_from_real_mirror_ball_recover_matte_sphere_normals(tmp_path):
    dataset_directory = REAL_DATA_DIRECTORY / "psm-uw"
    assert compute_light_errors_deg(dataset_directory).max() <= 1.5
    shutil.copytree(
        dataset_directory / "chrome", tmp_path / "ball", ignore=shutil.ignore_patterns("*mask*")
    )
    assert run_command("lights", f"--out={tmp_path}/lights.txt", tmp_path / "ball") == 0
    stereo = Stereo.of_files(tmp_path / "lights.txt")
    (surface,) = stereo.read(captures.photos_in(dataset_directory / "gray"))
    y, x = np.indices(surface.albedo.shape)
    normal_xy = np.dstack([x - 244.5, 144.5 - y]) / 108.25
    sphere_mask = np.linalg.norm(normal_xy, axis=-1) < 0.9
    normal_z = np.sqrt(1 - np.square(normal_xy[sphere_mask]).sum(axis=1))
    expected = np.column_stack([normal_xy[sphere_mask], normal_z])
    assert compute_angles_deg(surface.normals[sphere_mask], expected).mean() < 6


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (np.roll(range(8), 1), "rotated by 45 degrees"),
        (np.roll(range(8), -2), "rotated by 90 degrees"),
        (np.roll(range(8)[::-1], 2), "in reverse order"),
        (np.arange(8)[::-1], "in reverse order"),
    ],
)
def test_lamps_that_are_all_out_of_order_are_named(lights_path, tmp_path, capsys, order, expected):
    capture = save_photos(tmp_path / "capture", PHOTOS[order])
    assert run_normals(lights_path, "--method=least_squares", capture) == 1
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("name", ["second/burst.mp4", "second.zip", "first/burst.seq"])
def test_unread_file_that_may_hold_photos_needs_review(lights_path, tmp_path, capsys, name):
    save_photos(tmp_path / "in/first", PHOTOS)
    (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
    (tmp_path / "in" / name).write_bytes(bytes(64))
    assert run_normals(lights_path, "--method=least_squares", tmp_path / "in") == 1
    assert f"{name}: not read" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("header", "row_format", "numbers", "expected_exit_code"),
    [
        ("x,y,z,light", "{vector},{number}", (1, 0, 3, 2, 4, 5, 6, 7), 0),
        ("name,x,y,z", "LED{number},{vector}", range(8), 0),
        ("name,x,y,z", "LED{number},{vector}", (1, 0, 3, 2, 4, 5, 6, 7), 2),
        ("name,x,y,z", "{number}.jpg,{vector}", (0, 1, 2, 3, 5, 6, 7, 8), 2),
    ],
)
def test_names_that_contradict_the_line_order_are_followed_or_rejected(
    lights_path, tmp_path, header, row_format, numbers, expected_exit_code
):
    vectors = [",".join(map(str, light)) for light in LIGHTS]
    rows = [row_format.format(number=number, vector=vectors[number % 8]) for number in numbers]
    summary_rows = ["Mean value,0,0,0.7"] if header.startswith("name") else []
    lights_path.write_text("\n".join([header, *rows, *summary_rows]))
    capture = save_photos(tmp_path / "capture", PHOTOS)
    assert run_normals(lights_path, "--method=least_squares", capture) == expected_exit_code
    assert expected_exit_code or compute_mean_error_deg(tmp_path) < 0.1
