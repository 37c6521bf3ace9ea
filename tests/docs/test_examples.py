"""Runs every command and Python example of the README and docs/, as a reader would."""

import shutil

import pytest

from diss_jax.inspection import stations
from planar_jax.gauging import plan_file
from tests.docs import user_files
from tests.docs.pages import PAGES, Snippet, get_code_block, read_page, split_commands
from tests.docs.runner import get_stud_demo_directory, run_page, run_snippet
from tests.planar_jax.rigs import read_csv_rows, run_command

STUD_TUTORIAL = "docs/tutorials/studs.md"
PLANE_TUTORIAL = "docs/tutorials/plane.md"


@pytest.fixture(scope="module")
def plane_tutorial(tmp_path_factory):
    """The directory in which the plane tutorial ran, and its standard output."""
    directory = tmp_path_factory.mktemp("reader")
    return directory, run_page(PLANE_TUTORIAL, directory)


@pytest.fixture(scope="module")
def shared_directory(plane_tutorial, tmp_path_factory):
    """The directory of all other pages, so that a training command on two pages is resumed."""
    directory, _ = plane_tutorial
    shutil.copytree(get_stud_demo_directory(tmp_path_factory), directory / "stud_demo")
    user_files.write_user_files(directory)
    return directory


@pytest.mark.slow
def test_plane_tutorial_matches_documented_results(plane_tutorial):
    directory, output = plane_tutorial
    assert "\n102.420 ± 0.020 mm\n" in output
    assert "`102.420 ± 0.020 mm`" in read_page(PLANE_TUTORIAL)
    distance_rows = read_csv_rows(directory / "plane_demo/distances.csv")
    errors_mm = [abs(float(row["distance_mm"]) - float(row["true_mm"])) for row in distance_rows]
    assert max(errors_mm) < 0.005
    result_rows = read_csv_rows(directory / "plane_demo/results.csv")
    (failed_row,) = (row for row in result_rows if row["verdict"] == "fail")
    assert failed_row["image"].endswith("7.png")
    assert float(failed_row["value_mm"]) == pytest.approx(14.3, abs=0.02)
    assert "7 photos: 6 pass, 1 fail" in output
    assert "diameter_1: 3 parts" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (STUD_TUTORIAL, PLANE_TUTORIAL)]
)
def test_page_examples_run(page, shared_directory):
    """`run_snippet` checks each example's exit code, standard output and output files."""
    run_page(page, shared_directory)


@pytest.mark.slow
def test_documented_stations_file_loads(shared_directory):
    path = shared_directory / "stud_demo/documented.toml"
    path.write_text(get_code_block("docs/commands/stations.md", "toml"))
    assert list(stations.load(path)["left"].studs) == ["B"]


def test_documented_plan_and_callouts_load_with_a_taught_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user_files.write_bracket_drawing(tmp_path / "part.dxf")
    path = tmp_path / "plan.toml"
    run_command("teach", "--drawing=part.dxf", "--tolerance=0.15", f"--out={path}")
    taught_plan = path.read_text("utf-8")
    contours = taught_plan[taught_plan.index("[contours]") :]
    path.write_text(get_code_block("docs/commands/gauging.md", "toml") + contours, "utf-8")
    assert plan_file.load(path).characteristics["bore"].nominal == 14
    path.write_text(taught_plan + get_code_block("docs/commands/callouts.md", "toml"), "utf-8")
    assert plan_file.load(path).characteristics["hole_position"].modifiers.mmc == 7.9


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "cowsay moo"),
        ("bash", "make test"),
        ("sh", "pip install '.[no_such_extra]'"),
        ("sh", "make no_such_target"),
        ("sh", "python -m benchmarks.pretext_study no_such_study"),
        ("sh", "python -m planar_jax.main board --no_such_flag"),
        ("sh", "python -m planar_jax.main measure --calibration=no_such.npz 1 2 3 4"),
        ("sh", "python -m planar_jax.main board  # exits with 1"),
    ],
)
def test_invalid_or_unknown_example_fails(language, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, SystemExit)):
        run_snippet(Snippet(language, text))


def test_command_may_span_lines():
    commands = split_commands('a \\\n  b  # it\'s c\n\n# d\ne "f\ng"\n')
    assert [command.words for command in commands] == [["a", "b"], ["e", "f\ng"]]
