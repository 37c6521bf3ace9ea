import os
import struct
import sys

import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import Base as Tag

from metrology_core import images
from metrology_core.errors import InputError
from metrology_core.images import videos
from metrology_core.reporting.drawing import draw_overlay
from tests.fuzzing import fuzz_reader
from tests.helpers import save_image, save_video

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")  # pytest undoes the reader's own filter


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (3,), (4,)])
def test_bit_depth_and_channels_are_preserved(tmp_path, suffix, dtype, channels):
    stored = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 7, *channels), dtype)
    if channels == (4,):
        stored[..., 3] = np.iinfo(dtype).max
    image = images.read_image(save_image(tmp_path / "스터드 é" / f"a{suffix}", stored))
    assert image.dtype == dtype
    np.testing.assert_array_equal(image, stored[..., :3] if channels else np.dstack([stored] * 3))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    pixels = np.zeros((16, 32), np.uint8)
    pixels[:8, :8] = 255
    exif = PIL.Image.Exif()
    exif[Tag.Orientation] = 6  # displayed rotated 90 degrees clockwise
    path = tmp_path / f"a{suffix}"
    PIL.Image.fromarray(pixels).save(path, exif=exif)
    np.testing.assert_allclose(images.read_image(path)[..., 0], np.rot90(pixels, -1), atol=5)


NOISE = np.random.default_rng(0).integers(0, 255, (24, 32, 4), np.uint8)
SAVE_OPTIONS = {
    "a.png": {},
    "a.bmp": {},
    "a.ppm": {},
    "a.jpg": {},
    "progressive.jpg": {"progressive": True},
    "a.tif": {},
    "lzw.tif": {"compression": "tiff_lzw"},
}


def save_noise_image(directory, name):
    PIL.Image.fromarray(NOISE[..., :3]).save(directory / name, **SAVE_OPTIONS[name])
    return directory / name


@pytest.mark.parametrize("name", SAVE_OPTIONS)
def test_truncated_image_is_rejected_with_its_name(tmp_path, name):
    path = save_noise_image(tmp_path, name)
    content = path.read_bytes()
    for length in range(0, len(content) - 20, len(content) // 20):
        paddings = [b""]
        if name.endswith(("jpg", "png")):  # the other formats cannot detect zero padding
            paddings.append(bytes(len(content) - length))
        for padding in paddings:
            path.write_bytes(content[:length] + padding)
            with pytest.raises(InputError, match=name):
                images.read_image(path)


@pytest.mark.parametrize("name", [*SAVE_OPTIONS, "uint16.png", "uint16.tif"])
def test_mutated_image_matches_its_header_or_is_rejected(tmp_path, name, monkeypatch):
    def check_image(path):
        assert images.read_image(path).shape == (*images.read_header(path).size[::-1], 3)
        assert images.read_sensor_image(path)[0].ndim == 2

    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    uint16_pixels = NOISE[:4, :4] * np.uint16(257)
    path = (
        save_noise_image(tmp_path, name)
        if name in SAVE_OPTIONS
        else save_image(tmp_path / name, uint16_pixels)
    )
    fuzz_reader(path, check_image)


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("mode", ["RGBA", "P", "L", "1"])
def test_alpha_is_dropped_and_palettes_are_expanded(tmp_path, suffix, mode):
    image = PIL.Image.fromarray(NOISE if mode == "RGBA" else NOISE[..., :3]).convert(mode)
    path = tmp_path / f"a{suffix}"
    image.save(path)
    np.testing.assert_array_equal(images.read_image(path), image.convert("RGB"))


def test_grey_image_is_single_channel_in_any_storage_mode(tmp_path):
    grey = NOISE[..., 0]
    PIL.Image.fromarray(grey).convert("P").save(tmp_path / "palette.png")
    for path in (tmp_path / "palette.png", save_image(tmp_path / "a.bmp", np.dstack([grey] * 3))):
        np.testing.assert_array_equal(images.read_photo(path), grey)


def replace_tiff_tag(path, tag, old_value, new_value):
    entry = struct.Struct("<HHIH")
    content = path.read_bytes()
    assert content.count(entry.pack(tag, 3, 1, old_value)) == 1
    path.write_bytes(
        content.replace(entry.pack(tag, 3, 1, old_value), entry.pack(tag, 3, 1, new_value))
    )
    return path


def test_uint16_tiff_honours_inversion_and_rejects_planar_or_float_pixels(tmp_path):
    uint16_pixels = NOISE[..., :3] * np.uint16(257)
    path = replace_tiff_tag(
        save_image(tmp_path / "a.tif", uint16_pixels[..., 0]), Tag.PhotometricInterpretation, 1, 0
    )
    np.testing.assert_array_equal(images.read_photo(path), 65535 - uint16_pixels[..., 0])
    with pytest.raises(InputError, match="separate planes"):
        images.read_image(
            replace_tiff_tag(save_image(path, uint16_pixels), Tag.PlanarConfiguration, 1, 2)
        )
    with pytest.raises(InputError, match="floating-point"):
        images.read_image(save_image(path, uint16_pixels[..., 0].astype("f")))


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_low_bit_depth_is_stretched_by_read_image_but_not_read_photo(tmp_path, bits):
    stored = np.linspace(0, 2**bits - 1, 64).astype(np.uint16).reshape(8, 8)
    path = save_image(tmp_path / "a.png", stored)
    np.testing.assert_array_equal(images.read_photo(path), stored)
    unit_pixels = images.convert_to_unit_range(images.read_image(path))[..., 0]
    np.testing.assert_allclose(unit_pixels, stored / (2**bits - 1), atol=1e-5)


def test_pixel_limit_is_checked_from_header(tmp_path):
    path = tmp_path / "huge.pgm"
    path.write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(InputError, match="over 160,000,000 pixels"):
        images.read_image(path)


def test_multipage_tiff_is_rejected_but_thumbnail_is_accepted(tmp_path):
    page = PIL.Image.new("L", (8, 6))
    path = tmp_path / "a.tif"
    page.save(path, save_all=True, append_images=[page.resize((4, 3))])
    assert images.read_image(path).shape == (6, 8, 3)
    page.save(path, save_all=True, append_images=[page])
    with pytest.raises(InputError, match="stack of pages"):
        images.read_image(path)


def test_video_without_declared_length_is_counted(tmp_path):
    frame = save_image(tmp_path / "a.jpg", np.zeros((16, 16), np.uint8)).read_bytes()
    path = tmp_path / "stream.avi"
    path.write_bytes(frame * 30)
    assert videos.count_frames(path) == 30


def test_video_is_sampled_by_start_and_stride(tmp_path):
    frames = [np.full((16, 24), 20 * index, np.uint8) for index in range(10)]
    path = save_video(tmp_path / "v.avi", frames)
    assert videos.count_frames(path) == 10
    means = [frame.mean() for frame in videos.read_frames(path, start=1, stride=4)]
    np.testing.assert_allclose(means, [20, 100, 180], atol=3)


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mov"])
def test_truncated_video_is_rejected(tmp_path, suffix):
    path = save_video(tmp_path / f"v{suffix}", [NOISE[..., 0]] * 20)
    content = path.read_bytes()
    assert len(list(videos.read_frames(path))) == 20
    for length_fraction in (0.5, 0.95, 0.999):
        path.write_bytes(content[: int(length_fraction * len(content))])
        with pytest.raises(InputError, match="cut short"):
            next(videos.read_frames(path))


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mov"])
def test_mutated_video_is_read_or_rejected(tmp_path, suffix):
    path = save_video(tmp_path / f"v{suffix}", [NOISE[:8, :8, 0]] * 2)
    fuzz_reader(path, lambda path: (videos.count_frames(path), list(videos.read_frames(path))), 0.3)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' names are all Unicode")
def test_non_unicode_file_name_is_opened_and_drawn(tmp_path):
    name = os.fsdecode("스터드.avi".encode("cp949"))
    path = save_video(tmp_path / "v.avi", [NOISE[..., 0]] * 2).rename(tmp_path / name)
    assert len(list(videos.read_frames(path))) == 2
    assert draw_overlay(np.zeros((99, 99), "f"), [], name).any()
