import re

import numpy as np
import pytest
from matplotlib.figure import Figure

from metrology_core.errors import InputError
from planar_jax.boards.detection import detect_photos
from planar_jax.boards.printing import write_board
from tests.planar_jax.rigs import run_command


@pytest.mark.parametrize("spec", ["chessboard:7x4", "dots:7x4", "charuco:8x5:DICT_5X5_50"])
def test_printed_board_has_true_size_and_top_left_origin(spec, tmp_path, monkeypatch):
    savefig = Figure.savefig

    def save_with_raster_copy(figure, *args, **kwargs):
        savefig(figure, tmp_path / "page.png", dpi=127)  # 5 pixels per millimetre
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", save_with_raster_copy)
    assert run_command("board", f"--board={spec}", "--pitch_mm=17", f"--out={tmp_path}/b.pdf") == 0
    media_box = re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+)", (tmp_path / "b.pdf").read_bytes())
    assert np.allclose([float(side) * 25.4 / 72 for side in media_box.groups()], [297, 210])
    grid = detect_photos([tmp_path / "page.png"], spec)[0].grid
    assert len(grid) == 28
    assert np.allclose(grid.fit_axes(), 85 * np.eye(2), atol=0.02)


@pytest.mark.parametrize(
    ("spec", "pitch_mm", "file_name", "message"),
    [
        ("dots", 10, "b.pdf", "needs a size"),
        ("dots:9x6", 35, "b.svg", "or a3"),
        ("dots:9x6", 10, "b.jpg", "true size"),
        ("charuco:20x20:DICT_4X4_50", 5, "b.pdf", "200 markers"),
    ],
)
def test_unprintable_board_raises_and_writes_nothing(spec, pitch_mm, file_name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_board(tmp_path / file_name, spec, pitch_mm)
    assert not list(tmp_path.iterdir())
