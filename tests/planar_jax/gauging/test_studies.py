import math

import numpy as np
import pytest

from metrology_core.errors import InputError
from planar_jax.gauging.studies import Study, analyse
from planar_jax.gauging.studies.capability import compute_capability
from planar_jax.gauging.studies.control_charts import compute_range_constants
from planar_jax.gauging.studies.loading import read_studies
from planar_jax.reports.study import format_summary
from tests.planar_jax.rigs import run_command

RNG = np.random.default_rng(0)
VALUES = np.round(20 + RNG.normal(0, 1, (5, 1, 1)) + RNG.normal(0, 0.1, (5, 2, 3)), 2)
PARTS, OPERATORS, TRIALS = map(range, VALUES.shape)


def format_lines(*rows):
    return "\n".join(",".join(map(str, row)) for row in rows)


LONG_HEADER = "part", "operator", "trial", "value"
LONG_ROWS = [
    (part + 1, "AB"[operator], trial + 1, VALUES[part, operator, trial])
    for trial in TRIALS
    for operator in OPERATORS
    for part in PARTS
]
PART_ROWS = [(part + 1, *VALUES[part].ravel()) for part in PARTS]
TRIAL_ROWS = [
    ("AB"[operator] if trial == 0 else "", trial + 1, *VALUES[:, operator, trial], 9.99)
    for operator in OPERATORS
    for trial in TRIALS
]
CELLS = list(np.ndindex(VALUES.shape[:2]))
TABLES = {
    "long": format_lines(LONG_HEADER, *LONG_ROWS),
    "no trial": format_lines(
        ("Part No.", "Appraiser", "Length (mm)"),
        *((part, operator, value) for part, operator, _, value in LONG_ROWS),
    ),
    "title": format_lines(
        ("Part", "Shaft 7"), (), ("Part", "Operator", "Trial", "Value"), *LONG_ROWS
    ),
    "row per cell": format_lines(
        ("Part", "Operator", "Trial 1", "Trial 2", "Trial 3", "Range"),
        *((part + 1, "AB"[operator], *VALUES[part, operator], 0.1) for part, operator in CELLS),
    ),
    "row per part": format_lines(("Part", "A 1", "A 2", "A 3", "B 1", "B 2", "B 3"), *PART_ROWS),
    "merged": format_lines(("Part", "A", "", "", "B", "", ""), ("", 1, 2, 3, 1, 2, 3), *PART_ROWS),
    "restarting": format_lines(
        ("", "A", "", "", "B", "", ""), ("Part", 1, 2, 3, 1, 2, 3), *PART_ROWS
    ),
    "sheet": format_lines(
        ("Appraiser", "Trial", 1, 2, 3, 4, 5, "Average"),
        *TRIAL_ROWS[:3],
        ("", "Average", 1, 1, 1, 1, 1),
        *TRIAL_ROWS[3:],
    ),
    "operators across": format_lines(
        ("Part", "Trial", "Operator A", "Operator B"),
        *((part + 1, trial + 1, *VALUES[part, :, trial]) for part in PARTS for trial in TRIALS),
    ),
    "Max": format_lines(
        ("Part", "Tester", "Trial 1", "Trial 2", "Trial 3", "Temp"),
        *(
            (part + 1, ("Max", "Min Li")[operator], *VALUES[part, operator], 20)
            for part, operator in CELLS
        ),
    ),
    "unit in cells": format_lines(LONG_HEADER, *((*row[:3], f"{row[3]} mm") for row in LONG_ROWS)),
    "units row": format_lines(("Shaft", "Line 3"), LONG_HEADER, ("-", "", "", "[mm]"), *LONG_ROWS),
    "wide with units and remarks": format_lines(
        ("Part", "A 1", "A 2", "A 3", "B 1", "B 2", "B 3", "Remark"),
        ("", *["mm"] * 6),
        *((*row, ("", "burr", "2 mm")[row[0] % 3]) for row in PART_ROWS),
    ),
    "operator last": format_lines(
        ("Part", "Trial 1", "Trial 2", "Trial 3", "Operator"),
        ("-", "-", "-", "-", ""),
        *((part + 1, *VALUES[part, operator], "AB"[operator]) for part, operator in CELLS),
    ),
    "remarks": format_lines(
        ("part", "operator", "value", "Comments"),
        *((*row[:2], row[3], ("ok", "repeated")[row[2] == 2]) for row in LONG_ROWS),
    ),
    "german": format_lines(
        ("Prüfer", "Durchgang", *(f"Teil {part}" for part in PARTS)),
        *(row[:-1] for row in TRIAL_ROWS),
    ),
}
CONSTANT_ROWS = [(part, trial, part) for part, operator, trial, _ in LONG_ROWS if operator == "A"]


def read_study_text(directory, text, **options):
    (directory / "t.csv").write_text(text, encoding="utf-8")
    return read_studies(directory / "t.csv", **options)


@pytest.mark.parametrize("has_decimal_comma", [False, True])
@pytest.mark.parametrize("layout", TABLES)
def test_every_layout_gives_the_same_values(layout, has_decimal_comma, tmp_path):
    text = TABLES[layout]
    if has_decimal_comma:
        text = text.replace(",", ";").replace(".", ",")
    (study,) = read_study_text(tmp_path, text)
    assert np.array_equal(study.values, VALUES)


def test_ambiguous_orientation_requires_the_parts_flag(tmp_path):
    rows = [(part + 1, *VALUES[part, 0]) for part in PARTS]
    text = format_lines(("Teil", "M1", "M2", "M3"), *rows)
    with pytest.raises(InputError, match="--parts=rows"):
        read_study_text(tmp_path, text)
    assert np.array_equal(read_study_text(tmp_path, text, parts="rows")[0].values, VALUES[:, :1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_lines(LONG_HEADER, *LONG_ROWS[1:]), "part 1 has 2 readings by operator A"),
        (format_lines(LONG_HEADER, *LONG_ROWS[:10]), "1 readings"),
        (format_lines(("part", "trial", "value"), *CONSTANT_ROWS), "all the same"),
        (TABLES["long"].replace(str(VALUES[0, 0, 0]), "2O.1"), "line 2: value is '2O.1'"),
        (format_lines(LONG_HEADER), "no rows"),
        (format_lines(("part", "trial", "value"), (1, 1, "2 mm"), (1, 2, "9 um")), "several units"),
        (TABLES["long"].replace("operator", "Person"), "'Person' tells readings apart"),
        (TABLES["operators across"].replace("Operator ", "Ms "), "operators or features"),
        (format_lines(("Teil", "Prüfer", "Messung", "Wert"), *LONG_ROWS), "is not clear"),
        (format_lines(("a", "b"), (1.5, 2.5), (3.5, 4.5)), "no column names or numbers"),
    ],
)
def test_invalid_table_raises_with_reason(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_study_text(tmp_path, text)


def test_analyse_recovers_simulated_variance_components():
    rng = np.random.default_rng(1)
    sigma_by_shape = {(300, 1, 1): 2, (1, 200, 1): 0.5, (300, 200, 1): 0.3, (300, 200, 2): 0.4}
    values = sum(rng.normal(0, sigma, shape) for shape, sigma in sigma_by_shape.items())
    analysis = analyse(Study("", (), (), values, tolerance=60))
    sigmas = [
        analysis.part_sigma,
        analysis.operator_sigma,
        analysis.interaction_sigma,
        analysis.repeatability_sigma,
    ]
    assert sigmas == pytest.approx(list(sigma_by_shape.values()), rel=0.15)
    assert analysis.percent_grr == pytest.approx(33, abs=3)
    assert analysis.judgement == "acceptable"


@pytest.mark.parametrize(
    ("resolution", "tolerance_steps", "expected"),
    [
        (0.1, 7, "unacceptable"),
        (0.0254, 9, "unacceptable"),
        (0.1, None, "unacceptable"),
        (0.1, 10, "marginal"),
        (0.01, 70, "acceptable"),
    ],
)
def test_readings_that_repeat_exactly_are_judged_by_their_resolution(
    resolution, tolerance_steps, expected
):
    steps = np.tile(
        np.array([99, 100, 101, 100, 99, 101, 100, 100, 101, 99])[:, None, None], (3, 3)
    )
    steps[0, 1, 1] += 1
    tolerance = tolerance_steps and tolerance_steps * resolution
    analysis = analyse(Study("", (), (), steps * resolution, tolerance))
    assert analysis.judgement == expected
    assert analysis.repeatability_sigma == pytest.approx(resolution / math.sqrt(12))
    assert math.floor(analysis.ndc) == 3
    assert f"rounding to {resolution}" in format_summary(analysis)


def test_operators_with_different_zeros_do_not_refine_the_resolution():
    sizes = np.tile(np.array([9.9, 10, 10.1, 10, 9.9])[:, None, None], (3, 3))
    analysis = analyse(Study("", (), (), sizes + np.array([[0], [0.001], [0.003]]), 0.7))
    assert analysis.study.resolution == pytest.approx(0.1)
    assert analysis.judgement == "unacceptable"


def test_range_constants_match_published_values():
    expected = np.array([(1.128, 0.853), (1.693, 0.888), (3.078, 0.797)])
    actual = np.array([compute_range_constants(sample_size) for sample_size in (2, 3, 10)])
    assert actual == pytest.approx(expected, abs=1e-3)


def test_drift_lowers_ppk_but_not_cpk():
    values = 11 + np.random.default_rng(0).normal(0, 0.5, 5000)
    assert compute_capability(values, 7, 13)[2:] == pytest.approx([2, 4 / 3] * 2, rel=0.04)
    drifting = compute_capability(values + np.linspace(-2, 2, 5000), -math.inf, 13)
    assert math.isnan(drifting.cp)
    assert drifting.ppk < 0.6
    assert drifting.cpk > 1.25


def test_study_command_writes_charts_and_escapes_names(tmp_path, capsys):
    table_path = tmp_path / "t.csv"
    table_path.write_text(TABLES["long"].replace(",A,", r",<b>$\x$,"))
    assert run_command("study", "--tolerance=3", f"--out={tmp_path}/s.html", table_path) == 0
    html = (tmp_path / "s.html").read_text()
    assert "<img" in html
    assert "&lt;b&gt;" in html
    assert "% of the tolerance" in capsys.readouterr().out
    assert run_command("study", f"--out={table_path}", table_path) == 2
