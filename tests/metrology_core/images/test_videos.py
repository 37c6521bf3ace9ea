"""Frame indices, bit depth and orientation of videos, as cameras and editors write them."""

import struct
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from metrology_core.errors import InputError
from metrology_core.images import videos
from tests.helpers import save_video

FRAMES = [np.full((32, 48), 8 * index, np.uint8) for index in range(30)]


def encode_video(path, codec, timestamps, frames=FRAMES, pixel_format="yuv420p", rate=25):
    with av.open(path, "w") as container:
        stream = container.add_stream(
            codec, rate, {"g": "10", "bf": "2"} if codec == "h264" else {}
        )
        stream.cctx.height, stream.cctx.width = frames[0].shape
        stream.cctx.pix_fmt = pixel_format
        for timestamp, pixels in zip(timestamps, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(
                pixels, "gray16le" if pixels.itemsize > 1 else "gray"
            )
            frame.pts, frame.time_base = timestamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_values_by_index(path):
    """Returns the index in `FRAMES` that each frame shows."""
    return {index: round(frame.mean() / 8) for index, frame in videos.read_indexed_frames(path)}


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.avi", "mpeg4"),
        ("a.avi", "h264"),
        ("a.mp4", "h264"),
        ("a.mkv", "h264"),
        ("a.mts", "h264"),
    ],
)
@pytest.mark.parametrize("dropped_indices", [(), (11, 12, 20)])
def test_frames_after_a_dropped_one_keep_their_indices(
    tmp_path, name, codec, dropped_indices, caplog
):
    indices = [index for index in range(30) if index not in dropped_indices]
    if (name, codec) == ("a.avi", "h264"):  # AVI cannot store a gap between reordered frames
        indices = list(range(30))
    path = encode_video(tmp_path / name, codec, indices, [FRAMES[index] for index in indices])
    assert read_values_by_index(path) == {index: index for index in indices}
    assert videos.count_frames(path) == len(indices)
    assert ("3 of 30 frames are missing, first frame 11" in caplog.text) == (len(indices) < 30)


def test_variable_frame_rate_is_numbered_consecutively(tmp_path):
    timestamps = np.cumsum([33, 50, 41] * 10).tolist()
    path = encode_video(tmp_path / "a.mkv", "h264", timestamps, rate=1000)
    assert read_values_by_index(path) == {index: index for index in range(30)}


def test_damaged_frame_is_named(tmp_path):
    path = save_video(tmp_path / "a.avi", FRAMES)
    chunks = path.read_bytes().split(b"\xff\xd8\xff")
    chunks[28] = bytes(200) + chunks[28][200:]
    path.write_bytes(b"\xff\xd8\xff".join(chunks))
    with pytest.raises(InputError, match="damaged, at or soon after frame 27"):
        read_values_by_index(path)


def test_video_trimmed_by_an_edit_list_is_read(tmp_path, caplog):
    path = encode_video(tmp_path / "a.mp4", "h264", range(-7, 23))
    assert read_values_by_index(path) == {index: index + 7 for index in range(23)}
    assert videos.count_frames(path) == 23
    assert not caplog.text


def test_16_bit_video_keeps_its_depth(tmp_path):
    frames = np.random.default_rng(0).integers(0, 65536, (2, 32, 48), np.uint16)
    path = encode_video(tmp_path / "a.mkv", "ffv1", range(2), frames, "gray16le")
    np.testing.assert_array_equal(np.array(list(videos.read_frames(path)))[..., 0], frames)


def test_uncompressed_bottom_up_avi_is_upright(tmp_path):
    frame = np.repeat(np.arange(32, dtype=np.uint8)[:, None], 48, axis=1)
    path = encode_video(tmp_path / "a.avi", "rawvideo", range(2), [frame] * 2, "bgr24")
    content = path.read_bytes()
    top_down_header = struct.pack("<Iii", 40, 48, -32)
    assert top_down_header in content
    path.write_bytes(content.replace(top_down_header, struct.pack("<Iii", 40, 48, 32)))
    np.testing.assert_array_equal(next(videos.read_frames(path))[..., 0], frame[::-1])


def test_display_rotation_is_applied(tmp_path):
    frame = np.zeros((32, 48), np.uint8)
    frame[:16, :16] = 200
    path = encode_video(tmp_path / "a.mp4", "h264", range(2), [frame] * 2)
    identity, clockwise = (
        struct.pack(">9i", a, b, 0, -b, a, 0, 0, 0, 2**30) for a, b in ((2**16, 0), (0, 2**16))
    )
    path.write_bytes(clockwise.join(path.read_bytes().rsplit(identity, 1)))
    np.testing.assert_allclose(next(videos.read_frames(path))[..., 0], np.rot90(frame, -1), atol=20)


def test_pyav_is_not_imported_with_the_module():
    program = "import sys, metrology_core.images.videos; assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_long_gap_keeps_indices_although_timestamps_are_rounded(tmp_path):
    indices = [*range(15), *range(60, 75)]
    path = encode_video(tmp_path / "a.mkv", "h264", indices, rate=30)
    assert list(read_values_by_index(path)) == indices


def test_file_with_two_cameras_streams_is_rejected(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        for stream in [container.add_stream("ffv1", 25, width=48, height=32) for _ in range(2)]:
            for pixels in FRAMES[:3]:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
    with pytest.raises(InputError, match="several video streams"):
        read_values_by_index(tmp_path / "a.mkv")
