"""Reads the frames of a video. An image is treated as a video with one frame."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from metrology_core.errors import InputError
from metrology_core.images import check_pixel_count, convert_to_rgb, read_image, stretch_bit_depth
from metrology_core.io.directories import is_video
from metrology_core.io.files import open_reader

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

# FFmpeg detects the format from the content, and its playlist formats would open other files.
_DEMUXERS = "asf,avi,flv,h264,jpeg_pipe,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,ogg"
_MAX_JITTER = 0.25  # of a constant frame interval
_MP4_BOXES = {b"ftyp", b"free", b"wide", b"skip", b"uuid", b"moov", b"moof", b"sidx", b"mdat"}
_MATROSKA_ELEMENTS = {b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"}  # EBML header, and segment
_MIN_READABLE_FRACTION = 0.9  # of the declared duration, which some containers only estimate

_log = logging.getLogger(__name__)


def _parse_chunk_length(header: bytes) -> int:
    """Returns the length in bytes of a top-level AVI, MP4 or Matroska chunk, or 0 if unknown."""
    if header[:4] == b"RIFF":
        size = int.from_bytes(header[4:8], "little")
        return 0 if size == 2**32 - 1 else 8 + size
    if header[4:8] in _MP4_BOXES:
        size = int.from_bytes(header[:4])
        return int.from_bytes(header[8:16]) if size == 1 else size
    if header[:4] in _MATROSKA_ELEMENTS and header[4:]:
        size_width = 9 - header[4].bit_length()
        unknown_size = 2 ** (7 * size_width) - 1
        size = int.from_bytes(header[4 : 4 + size_width]) & unknown_size
        return 0 if size == unknown_size else 4 + size_width + size
    return 0


def _check_not_truncated(path: Path) -> None:
    """Raises `InputError` if a chunk extends past the end of the file.

    FFmpeg would stop early without an error, and fill in the rest of the last frame.
    """
    with open_reader(path) as file:
        while chunk_length := _parse_chunk_length(header := file.read(16)):
            chunk_end = file.tell() - len(header) + chunk_length
            if (missing_bytes := chunk_end - path.stat().st_size) > 0:
                reason = f"the file is cut short, by at least {missing_bytes:,} bytes"
                raise InputError(path, reason, "Save or copy it again")
            file.seek(chunk_end)


def _is_sequence(stream: "av.VideoStream") -> bool:
    """Returns whether `stream` is more than a cover picture or a thumbnail."""
    from av.stream import Disposition

    return stream.frames != 1 and Disposition.attached_pic not in stream.disposition


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[tuple["InputContainer", "av.VideoStream"]]:
    import av  # slow to import, and most commands read no video

    _check_not_truncated(path)
    error = InputError(path, "the file is damaged or not a video", "Save it again as MP4")
    try:
        # An absolute path cannot be interpreted as a URL or a device.
        with av.open(
            str(path.resolve()), container_options={"format_whitelist": _DEMUXERS}
        ) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.cctx is None:
                raise error
            if sum(map(_is_sequence, container.streams.video)) > 1:
                reason = "the file holds several video streams"
                raise InputError(path, reason, "Save each camera's stream as a separate file")
            check_pixel_count(path, stream.cctx.width * stream.cctx.height)
            yield container, stream
    except (av.FFmpegError, UnicodeError) as cause:
        raise error from cause


def _skip_to_keyframe(packets: Iterator["av.Packet"]) -> Iterator["av.Packet"]:
    """Drops the packets that a trimmed video has before its first keyframe."""
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)


class _Timeline(NamedTuple):
    """The stored frames, in presentation order."""

    indices: list[int]  # a dropped frame leaves a gap
    index_by_timestamp: dict[int | None, int]  # empty if decoded frames have no valid timestamps


def _compute_indices(timestamps: list[int]) -> list[int]:
    """Returns each frame's index at a constant frame rate; at a variable rate, its position."""
    intervals = np.diff(timestamps)
    if len(intervals) and intervals.min() > 0:
        steps = intervals / np.sort(intervals)[(len(intervals) - 1) // 2]
        # Timestamps may be rounded to milliseconds, and a long gap multiplies that error.
        steps /= steps[np.abs(steps - 1) <= _MAX_JITTER].mean()
        if steps.min() > 0.5 and (np.abs(steps - steps.round()) <= _MAX_JITTER).all():
            return [0, *steps.round().astype(int).cumsum().tolist()]
    return list(range(len(timestamps)))


def _read_timeline(path: Path) -> _Timeline:
    """Returns the video's timeline, without decoding it."""
    import av

    with _open_video(path) as (container, stream):
        end_s = 0.0

        def iterate_packets() -> Iterator[av.Packet]:
            nonlocal end_s
            for packet in container.demux():  # the audio may last longer than the video
                if packet.time_base and (start := packet.pts or packet.dts) is not None:
                    end_s = max(end_s, float((start + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index == stream.index and packet.size:
                    yield packet

        # An edit list marks the frames that trimming has removed as discarded.
        packets = (item for item in _skip_to_keyframe(iterate_packets()) if not item.is_discard)
        is_avi = container.format.name == "avi"  # it stores only the decoding order
        timestamps = [packet.dts if is_avi else packet.pts for packet in packets]
        declared_s = (container.duration or 0) / av.time_base
        has_decoded_timestamps = not (is_avi and stream.cctx.has_b_frames)
    if not timestamps:
        raise InputError(path, "the video has no frames", "Save or copy it again")
    valid_timestamps = sorted({value for value in timestamps if value is not None})
    if len(valid_timestamps) < len(timestamps):
        return _Timeline(list(range(len(timestamps))), {})
    if end_s * (1 + 1 / len(timestamps)) < _MIN_READABLE_FRACTION * declared_s:
        reason = f"only {end_s:.2f} s of the video's {declared_s:.2f} s can be read"
        raise InputError(path, reason, "Save or copy it again")
    indices = _compute_indices(valid_timestamps)
    pairs = zip(valid_timestamps, indices, strict=True)
    return _Timeline(indices, dict(pairs) if has_decoded_timestamps else {})


def count_frames(path: Path) -> int:
    """Returns 1 for an image, or the number of frames that a video stores."""
    return len(_read_timeline(path).indices) if is_video(path) else 1


def _convert_frame(frame: "av.VideoFrame") -> np.ndarray:
    """Returns [height, width, 3] RGB as displayed, in uint16 if `frame` has over 8 bits."""
    components = frame.format.components
    if max(component.bits for component in components) <= 8:
        pixel_format = "rgb24"
    else:  # FFmpeg's conversion from grey to RGB is not exact
        pixel_format = "gray16le" if frame.format.name.startswith("gray") else "rgb48le"
    pixels = np.rot90(frame.to_ndarray(format=pixel_format), round(frame.rotation / 90))
    return convert_to_rgb(stretch_bit_depth(np.ascontiguousarray(pixels)))


def _decode_frames(path: Path) -> Iterator[tuple[int, "av.VideoFrame"]]:
    """Yields each frame with its index, and then logs any that are missing."""
    import av

    timeline = _read_timeline(path)
    expected_indices = iter(timeline.indices)
    index = -1
    gap_starts = []
    frame_count = 0
    with _open_video(path) as (container, stream):
        stream.cctx.options = {"err_detect": "explode"}  # instead of concealing damage
        try:
            for packet in _skip_to_keyframe(container.demux(stream)):
                for frame in stream.decode(packet):
                    if frame.is_corrupt:
                        raise av.InvalidDataError(0, "the frame is corrupt")
                    next_index = index + 1
                    index = timeline.index_by_timestamp.get(frame.pts, next(expected_indices, 0))
                    index = max(index, next_index)
                    gap_starts += [next_index] * (index > next_index)
                    frame_count += 1
                    check_pixel_count(path, frame.width * frame.height)
                    yield index, frame
        except av.FFmpegError as error:
            reason = f"the video is damaged, at or soon after frame {index + 1}"
            raise InputError(path, reason, "Save or copy it again") from error
    expected_count = timeline.indices[-1] + 1
    if not frame_count:
        raise InputError(path, "no frame can be decoded", "Save it again as MP4")
    if frame_count < expected_count:
        message = "%s: %d of %d frames are missing, first frame %d. The others keep their indices."
        first_index = [*gap_starts, index + 1][0]
        _log.warning(message, path, expected_count - frame_count, expected_count, first_index)


def read_indexed_frames(
    path: Path, start: int = 0, stride: int = 1
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields an image, or every `stride`-th stored frame of a video from `start`, with its index.

    Each frame is [height, width, 3] RGB, as `read_image` returns it. A frame that the recorder
    dropped has an index, which is skipped.
    """
    if not is_video(path):
        yield 0, read_image(path)
        return
    for index, frame in itertools.islice(_decode_frames(path), start, None, stride):
        yield index, _convert_frame(frame)


def read_frames(path: Path, start: int = 0, stride: int = 1) -> Iterator[np.ndarray]:
    """Yields the frames of `read_indexed_frames`."""
    return (frame for _, frame in read_indexed_frames(path, start, stride))
