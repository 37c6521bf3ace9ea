"""Metadata, previews and extra frames must not change an image's pixels in silence."""

import io

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pytest
from PIL.ExifTags import Base as Tag
from PIL.ImageOps import exif_transpose

from metrology_core import images
from metrology_core.errors import InputError
from metrology_core.io.directories import find_images
from planar_jax.edges import normalise_brightness
from tests.helpers import save_image

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")  # pytest undoes the reader's own filter

PIXELS = np.random.default_rng(0).integers(0, 255, (40, 56, 3), np.uint8)
IMAGE = PIL.Image.fromarray(PIXELS)
Y, X = np.indices((40, 56))
DISC = np.hypot(X - 25, Y - 20) < 12


def encode_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(("chunk", "content"), [(b"sRGB", b"\0"), (b"gAMA", (45455).to_bytes(4))])
def test_png_colour_chunks_do_not_change_grey_values(tmp_path, chunk, content):
    info = PIL.PngImagePlugin.PngInfo()
    info.add(chunk, content)
    IMAGE.save(tmp_path / "a.png", pnginfo=info)
    grey, _ = images.read_sensor_image(tmp_path / "a.png")
    np.testing.assert_allclose(grey, PIXELS @ [0.299, 0.587, 0.114], atol=0.6)


def test_every_image_format_is_found_and_is_read_or_rejected_by_name(tmp_path):
    for name in ("a.webp", "b.jfif", "c.jp2", "d.gif", "e.JPG"):
        IMAGE.save(tmp_path / name)
    for name in ("e.CR2", "f.dng", "g.heic"):
        IMAGE.save(tmp_path / name, "TIFF")
    paths = find_images([tmp_path])
    assert [path.stem for path in paths] == list("abcdefg")
    assert all(images.read_image(path).shape == PIXELS.shape for path in paths[:5])
    for path in paths[5:]:
        with pytest.raises(InputError, match=f"{path.suffix} is not supported"):
            images.read_image(path)


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp", ".tif"])
def test_file_with_several_frames_is_rejected(tmp_path, suffix):
    frames = [IMAGE.rotate(180)]
    if suffix == ".tif":
        frames = [IMAGE.resize((8, 6)), IMAGE.resize((60, 44))]
    IMAGE.save(tmp_path / f"a{suffix}", save_all=True, append_images=frames)
    with pytest.raises(InputError, match="stack of pages"):
        images.read_image(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("suffix", [".jpg", ".ppm"])
def test_concatenated_frames_are_rejected(tmp_path, suffix):
    path = save_image(tmp_path / f"a{suffix}", PIXELS)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="stack of pages"):
        images.read_image(path)


@pytest.mark.parametrize("location", ["exif", "mpo"])
def test_truncated_jpeg_with_a_preview_is_rejected(tmp_path, location):
    path = tmp_path / "a.jpg"
    preview = IMAGE.resize((8, 6))
    if location == "exif":
        IMAGE.save(path, exif=PIL.Image.Exif().tobytes() + encode_jpeg(preview))
    else:
        IMAGE.save(path, "MPO", save_all=True, append_images=[preview])
    assert images.read_image(path).shape == PIXELS.shape
    content = path.read_bytes()
    end = content.rindex(b"\xff\xd8") if location == "mpo" else len(content)
    for tail in (bytes(len(content) - end + 300), bytes(300) + content[end:]):
        path.write_bytes(content[: end - 300] + tail)
        with pytest.raises(InputError, match=r"cut short"):
            images.read_image(path)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_is_applied_and_xmp_orientation_is_not(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    info = PIL.PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", xmp.decode())
    exif = PIL.Image.Exif()
    exif[Tag.Make] = "camera"
    IMAGE.save(path, exif=exif, xmp=xmp, pnginfo=info, tiffinfo={Tag.XMLPacket: xmp})
    assert images.read_header(path) == ((56, 40), 1)
    stored = images.read_image(path)
    assert stored.shape == PIXELS.shape
    for orientation in range(2, 9):
        exif[Tag.Orientation] = orientation
        IMAGE.save(path, exif=exif)
        expected = PIL.Image.fromarray(stored)
        expected.info["exif"] = exif.tobytes()
        expected = exif_transpose(expected)
        np.testing.assert_array_equal(images.read_image(path), expected)
        assert images.read_header(path).size == expected.size
        np.testing.assert_array_equal(images.read_sensor_image(path, colour=True)[0], stored)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("grey", "alpha"),
    [
        (255 + 0 * X, DISC),
        (0 * X, DISC),
        (PIXELS[..., 0], DISC),
        (255 * DISC, X >= 0),
        (255 * (DISC | (X < 5)), X >= 5),
    ],
)
def test_mask_is_read_from_alpha_or_from_brightness(tmp_path, suffix, grey, alpha):
    path = tmp_path / f"mask{suffix}"
    PIL.Image.fromarray(np.uint8(np.dstack([grey, grey, grey, 255 * alpha]))).save(path)
    np.testing.assert_array_equal(images.read_mask(path), DISC)


@pytest.mark.parametrize("counter_pixels", [np.s_[0, :8], np.s_[-2:], np.s_[:6, 0]])
@pytest.mark.parametrize("counter", [65535, 5000])
def test_frame_counter_does_not_set_the_bit_depth(tmp_path, counter_pixels, counter):
    expected = np.where(DISC, 300, 3600).astype(np.uint16)
    stored = expected.copy()
    stored[counter_pixels] = counter
    path = save_image(tmp_path / "a.png", stored)
    np.testing.assert_array_equal(images.read_photo(path), expected)
    assert normalise_brightness(images.read_sensor_image(path)[0]).max() == pytest.approx(
        3600 / 4095
    )
    assert np.median(images.read_image(path)) == round(3600 / 4095 * 65535)


@pytest.mark.parametrize("is_progressive", [False, True])
@pytest.mark.parametrize("damage", ["closed_early", "lost_packet", "zeroed_sector"])
def test_jpeg_with_an_end_marker_but_damaged_data_is_rejected(tmp_path, is_progressive, damage):
    path = tmp_path / "a.jpg"
    invalid_exif = b"Exif\0\0II*\0\xff\xff\xff\x7f"
    noise = np.tile(PIXELS, (3, 3, 1))
    PIL.Image.fromarray(noise).save(path, progressive=is_progressive, exif=invalid_exif)
    assert images.read_image(path).shape == noise.shape
    content = path.read_bytes()
    start = 3 * len(content) // 4
    remainder = {
        "closed_early": content[-2:],
        "lost_packet": content[start + 512 :],
        "zeroed_sector": bytes(512) + content[start + 512 :],
    }
    path.write_bytes(content[:start] + remainder[damage])
    with pytest.raises(InputError, match="missing or damaged"):
        images.read_sensor_image(path)


@pytest.mark.parametrize("suffix", [".webp", ".jp2"])
def test_interrupted_copy_that_ends_in_zeros_is_rejected(tmp_path, suffix):
    IMAGE.save(path := tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[:-600] + bytes(600))
    with pytest.raises(InputError, match="cut short"):
        images.read_image(path)


def test_concatenated_pngs_are_rejected(tmp_path):
    (tmp_path / "a.png").write_bytes(2 * images.encode_image(PIXELS, ".png"))
    with pytest.raises(InputError, match="stack of pages"):
        images.read_image(tmp_path / "a.png")
