"""Reads and writes images at their full bit depth."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
import PIL.Image
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile

from metrology_core.errors import InputError
from metrology_core.io.directories import UNSUPPORTED_IMAGE_SUFFIXES, is_video
from metrology_core.io.files import open_reader, read_bytes, write_bytes

MAX_PIXELS = 160_000_000
MAX_BYTES = 2**31 - 1
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF
_WHITE_LEVELS = (2**10 - 1, 2**12 - 1, 2**14 - 1)  # of cameras that store fewer bits in uint16
_METADATA_BORDER_PX = 2  # the rows or columns that a camera may fill with a counter or a timestamp
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_SURPLUS_BYTES = 32
_JPEG_SCAN_MARKER = 0xDA
_JPEG_APP_MARKER = 0xE0  # the first of the metadata segments
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xfe])(..)", re.DOTALL)
_JPEG_START_OR_END_MARKER = re.compile(rb"\xff[\xd8\xd9]")
_PNG_END_AND_START = b"IEND\xaeB`\x82\x89PNG"
_UNWRITTEN_SECTOR = bytes(512)
_MPO_ENTRIES = 0xB002
_MAX_PREVIEW_FRACTION = 0.3  # of the first page's pixels; a pyramid's second level has a quarter
_IMAGEJ_STACK = re.compile(r"ImageJ=.*\bimages=(?!1\b)\d", re.DOTALL)
_FORMAT_HINT = "Save it again as PNG, JPEG, BMP or TIFF"
_TIFF_SEPARATE_PLANES = 2
_TIFF_WHITE_IS_ZERO = 0

# Pillow warns of sizes below `MAX_PIXELS` and of tags that are not used here. The filter is global
# because `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageHeader(NamedTuple):
    """The properties of an image that can be read without decoding its pixels."""

    size: tuple[int, int]  # width and height as displayed
    orientation: int  # EXIF: 1 if the image is stored as it is displayed


def check_pixel_count(path: Path, count: float) -> None:
    """Raises `InputError` if `count` exceeds `MAX_PIXELS`."""
    if count > MAX_PIXELS:
        reason = f"the image has over {MAX_PIXELS:,} pixels"
        raise InputError(path, reason, "Crop or downscale it")


def _has_several_frames(image: PIL.Image.Image) -> bool:
    """Returns whether `image` has further frames or pages, other than previews and masks."""
    if isinstance(image, JpegImageFile):  # phones append previews, gain maps and depth maps
        entries = getattr(image, "mpinfo", {}).get(_MPO_ENTRIES, ())
        return any("Multi-Frame" in entry["Attribute"]["MPType"] for entry in entries)
    if not isinstance(image, TiffImageFile):
        return getattr(image, "is_animated", False)
    max_preview_pixels = _MAX_PREVIEW_FRACTION * image.width * image.height
    for index in range(1, image.n_frames):
        image.seek(index)
        is_page = image.tag_v2.get(Tag.NewSubfileType, 0) in (0, 2)  # neither reduced nor a mask
        if is_page and image.width * image.height > max_preview_pixels:
            return True
    image.seek(0)
    # ImageJ gives a large stack only one directory.
    return bool(_IMAGEJ_STACK.match(str(image.tag_v2.get(Tag.ImageDescription))))


def _build_frames_error(path: Path) -> InputError:
    reason = "the file is an animation or a stack of pages"
    return InputError(path, reason, "Save each frame as a separate file")


@contextlib.contextmanager
def _open_image(path: Path, file: IO[bytes]) -> Iterator[PIL.Image.Image]:
    """Yields an undecoded image, so that an invalid or oversized one allocates no pixels."""
    if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:  # a raw file would give its preview
        raise InputError(path, f"the format {path.suffix} is not supported", _FORMAT_HINT)
    try:
        with PIL.Image.open(file) as image:
            check_pixel_count(path, image.width * image.height)
            if _has_several_frames(image):
                raise _build_frames_error(path)
            yield image
    except PIL.Image.DecompressionBombError:
        check_pixel_count(path, np.inf)
    except InputError:
        raise
    except Exception as error:  # on a damaged file, Pillow and OpenCV raise errors of any type
        reason = "the file is damaged, cut short or not an image"
        raise InputError(path, reason, _FORMAT_HINT) from error


def _get_orientation(image: PIL.Image.Image) -> int:
    # `getexif` falls back on XMP, which browsers and labelling tools ignore.
    exif = PIL.Image.Exif()
    exif.load(image.info.get("exif", b""))
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else exif
    orientation = tags.get(Tag.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def read_header(path: Path) -> ImageHeader:
    """Returns an image's displayed size and EXIF orientation."""
    with open_reader(path) as file, _open_image(path, file) as image:
        orientation = _get_orientation(image)
        size = image.size
        if isinstance(image, TiffImageFile):  # Pillow has already transposed its size
            size = (int(image.tag_v2[Tag.ImageWidth]), int(image.tag_v2[Tag.ImageLength]))
        is_transposed = orientation in _TRANSPOSED_ORIENTATIONS
        return ImageHeader(size[::-1] if is_transposed else size, orientation)


def _decode_with_opencv(content: bytes, flags: int) -> np.ndarray:
    # Pillow would truncate 16-bit colour to 8 bits.
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH | flags)
    if pixels is None:
        raise ValueError(f"OpenCV cannot decode the {len(content):,} bytes of content")
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


def _convert_with_pillow(image: PIL.Image.Image, mode: str) -> np.ndarray:
    """Returns the pixels in `mode` and in their stored orientation."""
    # Pillow orients a TIFF as it loads it, by EXIF or else by XMP.
    is_tiff = isinstance(image, TiffImageFile)
    applied_orientation = image.getexif().get(Tag.Orientation, 1) if is_tiff else 1
    return _undo_orientation(np.array(image.convert(mode)), applied_orientation)


def _decode_tiff(path: Path, content: bytes, image: TiffImageFile) -> np.ndarray:
    """Returns [height, width] grey or [height, width, 3] RGB pixels, oriented as stored."""
    tags = image.tag_v2
    bit_depth = max(tags.get(Tag.BitsPerSample, (1,)))
    if bit_depth > 16 or set(tags.get(Tag.SampleFormat, (1,))) != {1}:
        reason = "the pixels are floating-point, signed or of over 16 bits"
        raise InputError(path, reason, "Save the image with 8 or 16 bits, unsigned")
    is_grey = PIL.Image.getmodebase(image.mode) == "L"
    if bit_depth <= 8:  # for these, OpenCV premultiplies alpha and ignores missing strips
        return _convert_with_pillow(image, "L" if is_grey else "RGB")
    if not is_grey and tags.get(Tag.PlanarConfiguration) == _TIFF_SEPARATE_PLANES:
        # OpenCV would decode the planes as if they were interleaved.
        reason = "the TIFF holds 16-bit colours in separate planes"
        raise InputError(path, reason, "Save it with interleaved channels, or as PNG")
    oriented = _decode_with_opencv(content, cv2.IMREAD_ANYCOLOR)
    pixels = _undo_orientation(oriented, _get_orientation(image))
    return ~pixels if tags.get(Tag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO else pixels


def _undo_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Returns displayed `pixels` as they were before the EXIF `orientation` was applied."""
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Returns stored `pixels` as they are displayed. Only the quarter turns are not involutions."""
    return _undo_orientation(pixels, {6: 8, 8: 6}.get(orientation, orientation))


def _find_jpeg_end(path: Path, content: bytes) -> int:
    """Returns the offset after the main image's end marker; a preview has one of its own."""
    offset = len(_JPEG_START_MARKER)
    while segment := _JPEG_SEGMENT.search(content, offset):
        offset = segment.start(2) + max(int.from_bytes(segment[2]), 2)
        if segment[1][0] == _JPEG_SCAN_MARKER:
            marker = _JPEG_START_OR_END_MARKER.search(content, offset)
            if marker and marker[0] != _JPEG_START_MARKER:
                return marker.end()
            break
    # An interrupted copy can end in zeros, which would decode.
    raise InputError(path, "the file is cut short", "Save or copy it again")


def _can_decode_jpeg(segments: bytes) -> bool | None:
    """Returns whether `segments` fill the image; None for a variant such as arithmetic coding."""
    import av  # slow to import

    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode", "lowres": "3"}  # only each block's mean
    try:
        decoder.decode(av.Packet(_JPEG_START_MARKER + segments + _JPEG_END_MARKER))
    except av.FFmpegError as error:
        return False if isinstance(error, av.InvalidDataError) else None
    return True


def _check_jpeg_scans(path: Path, content: bytes) -> None:
    """Rejects a JPEG with lost or overwritten data, which libjpeg fills in with only a warning."""
    offset = len(_JPEG_START_MARKER)
    while (segment := _JPEG_SEGMENT.match(content, offset)) and segment[1][0] >= _JPEG_APP_MARKER:
        offset = segment.start(2) + max(int.from_bytes(segment[2]), 2)  # metadata may be invalid
    segments = content[offset : -len(_JPEG_END_MARKER)]
    unpadded = segments.rstrip(b"\0\xff")
    # Zeros can also decode to too many blocks, so that the last bytes are not needed.
    has_surplus = _UNWRITTEN_SECTOR in unpadded and _can_decode_jpeg(
        unpadded[:-_JPEG_SURPLUS_BYTES]
    )
    if has_surplus or _can_decode_jpeg(segments) is False:
        reason = "part of the image's data is missing or damaged"
        raise InputError(path, reason, "Save or copy it again")


def _check_single_image(path: Path, content: bytes, image: PIL.Image.Image) -> None:
    """Rejects damage that would decode, and the concatenated frames of a stream's recording."""
    if isinstance(image, JpegImageFile):
        end = _find_jpeg_end(path, content)
        _check_jpeg_scans(path, content[:end])
        has_next_frame = "mp" not in image.info and content.startswith(content[:12], end)
    elif isinstance(image, PpmImageFile):
        header_length = image.tile[0].offset
        first_offset = header_length + image.width * image.height // 8
        has_next_frame = content.find(content[:header_length], first_offset) > 0
    elif image.format == "PNG":
        has_next_frame = _PNG_END_AND_START in content
    elif image.format in ("WEBP", "JPEG2000") and content.endswith(_UNWRITTEN_SECTOR):
        raise InputError(path, "the file is cut short", "Save or copy it again")
    else:
        return
    if has_next_frame:
        raise _build_frames_error(path)


def _remove_embedded_metadata(pixels: np.ndarray) -> np.ndarray:
    """Returns uint16 `pixels`, with any border value beyond the image's bit depth replaced.

    Such a value is a camera's frame counter, and would make the image appear nearly black.
    """
    border = _METADATA_BORDER_PX
    if min(pixels.shape[:2]) < 16 * border:
        return pixels
    interior = pixels[border:-border, border:-border]
    limit = max(get_white_level(interior), 1.1 * int(interior.max()))
    if pixels.max() <= limit:
        return pixels
    nearest = cv2.copyMakeBorder(interior, border, border, border, border, cv2.BORDER_REPLICATE)
    return np.where(pixels > limit, nearest, pixels)


def _read_pixels(path: Path, prefers_grey: bool = False) -> tuple[np.ndarray, int]:
    """Returns grey or RGB pixels in their stored orientation, and the EXIF orientation."""
    if is_video(path):
        raise InputError(path, "the file is a video", "Save each part's frame as a photo")
    content = read_bytes(path, MAX_BYTES)
    with _open_image(path, io.BytesIO(content)) as image:
        _check_single_image(path, content, image)
        orientation = _get_orientation(image)
        if isinstance(image, TiffImageFile):
            pixels = _decode_tiff(path, content, image)
        else:
            # Only JPEG stores the luma. libpng would compute it through the file's gamma curve.
            is_luma = prefers_grey and isinstance(image, JpegImageFile)
            channel_flag = cv2.IMREAD_GRAYSCALE if is_luma else cv2.IMREAD_ANYCOLOR
            pixels = _decode_with_opencv(content, channel_flag | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels.dtype not in (np.uint8, np.uint16):
        reason = f"the pixels are {pixels.dtype}"
        raise InputError(path, reason, "Save the image with 8 or 16 bits")
    return pixels if pixels.dtype == np.uint8 else _remove_embedded_metadata(pixels), orientation


def convert_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Returns [height, width, 3] RGB from grey or RGB `pixels`."""
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def convert_to_grey(pixels: np.ndarray) -> np.ndarray:
    """Returns [height, width] grey from grey or RGB `pixels`."""
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def get_white_level(image: np.ndarray) -> int:
    """Returns 255 for uint8, or the least 10-, 12-, 14- or 16-bit maximum that covers `image`."""
    if image.dtype == np.uint8:
        return 255
    max_value = image.max()
    return next((level for level in _WHITE_LEVELS if max_value <= level), 65535)


def stretch_bit_depth(image: np.ndarray) -> np.ndarray:
    """Returns `image` with 10, 12 or 14 bits rescaled to 16, so that normals have unit length."""
    white_level = get_white_level(image)
    if white_level == np.iinfo(image.dtype).max:
        return image
    return np.rint(image * np.float32(65535 / white_level)).astype(np.uint16)


def read_image(path: Path) -> np.ndarray:
    """Reads an image as a viewer displays it: EXIF orientation applied, alpha dropped.

    Returns:
        [height, width, 3] RGB: uint8, or uint16 after `stretch_bit_depth`.
    """
    return convert_to_rgb(stretch_bit_depth(_apply_orientation(*_read_pixels(path))))


def _read_alpha(path: Path) -> np.ndarray | None:
    """Returns the [height, width] opacity as displayed, or None if the image has none."""
    with open_reader(path) as file, _open_image(path, file) as image:
        if not image.has_transparency_data:
            return None
        orientation = _get_orientation(image)
        return _apply_orientation(_convert_with_pillow(image, "RGBA")[..., 3], orientation)


def read_mask(path: Path) -> np.ndarray:
    """Returns the [height, width] bool pixels that are opaque or, in black and white, are white."""
    brightness = read_image(path).max(axis=-1)
    is_bright = brightness > brightness.max() / 2
    alpha = _read_alpha(path)
    if alpha is None or (is_opaque := alpha > alpha.max() / 2).all():
        mask = is_bright
    elif is_opaque.any():
        values = brightness[is_opaque]
        fractions = [(values == extreme).mean() for extreme in (0, max(values.max(), 1))]
        is_black_and_white = min(fractions) > 0.01 and sum(fractions) > 0.9
        mask = is_opaque & is_bright if is_black_and_white else is_opaque
    else:
        mask = is_opaque
    if not mask.any():
        hint = "Draw it white on one of the photos"
        raise InputError(path, "the mask is all black or transparent", hint)
    return mask


def _has_colour(rgb: np.ndarray) -> bool:
    return bool((rgb != rgb[..., :1]).any())


def read_photo(path: Path) -> np.ndarray:
    """Reads an image as `read_image` does, but unscaled, so that brightness is comparable.

    Returns:
        [height, width, 3] RGB or, if all channels are equal, [height, width]; uint8 or uint16.
    """
    photo = _apply_orientation(*_read_pixels(path))
    # The first row decides most colour photos without a scan of the whole image.
    if photo.ndim == 2 or _has_colour(photo[:1]) or _has_colour(photo):
        return photo
    return convert_to_grey(photo)


def read_sensor_image(path: Path, colour: bool = False) -> tuple[np.ndarray, int]:
    """Reads an image in sensor coordinates, ignoring its EXIF orientation.

    Returns:
        [height, width] grey or, with `colour`, [height, width, 3] RGB, uint8 or uint16 as stored;
        and the EXIF orientation, which is 1 if a viewer displays the same pixels.
    """
    pixels, orientation = _read_pixels(path, prefers_grey=not colour)
    return convert_to_rgb(pixels) if colour else convert_to_grey(pixels), orientation


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """Returns a grey or RGB `image` encoded in the format of `suffix`, such as ".png"."""
    pixels = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(suffix, pixels)[1].tobytes()


def decode_image(content: bytes) -> np.ndarray:
    """Returns the [height, width] grey or [height, width, 3] RGB input of `encode_image`."""
    return _decode_with_opencv(content, cv2.IMREAD_ANYCOLOR)


def write_image(path: Path, image: np.ndarray, durable: bool = True) -> None:
    """Writes a grey or RGB `image` atomically, in the format of the suffix of `path`."""
    write_bytes(path, encode_image(image, path.suffix), durable)


def convert_to_unit_range(image: np.ndarray) -> np.ndarray:
    """Returns a uint8 or uint16 `image` as float32 from 0 to 1."""
    return image.astype(np.float32) / np.iinfo(image.dtype).max


def normalise_brightness(image: np.ndarray) -> np.ndarray:
    """Returns an integer `image` as float32, scaled so that its maximum is 1."""
    return image / np.float32(max(image.max(), 1))


def convert_to_uint16(image: np.ndarray) -> np.ndarray:
    """Returns `image`, clipped to the range from 0 to 1, as full-range uint16."""
    return np.round(np.clip(image, 0, 1) * 65535).astype(np.uint16)
