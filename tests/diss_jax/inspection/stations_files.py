"""Variants of the tutorial's stations file, and a function that inspects with one."""

from diss_jax.inspection import demo
from tests.helpers import run_command
from tests.planar_jax.rigs import read_csv_rows

TWO_CAMERAS = demo.format_stations_file()
ONE_CAMERA = TWO_CAMERAS.partition("[stations.right]")[0]


def run_inspect(demo_directory, tmp_path, *paths, text=TWO_CAMERAS):
    """Returns the exit code and the rows of `out.csv`, with `text` as the stations file."""
    stations_path = demo_directory / "changed.toml"
    stations_path.write_text(text)
    output_path = tmp_path / "out.csv"
    code = run_command("inspect", f"--stations={stations_path}", f"--out={output_path}", *paths)
    return code, read_csv_rows(output_path) if code < 2 else None
