import math
import re

import numpy as np
import pytest

from metrology_core.errors import InputError
from metrology_core.io import tables
from tests.fuzzing import fuzz_reader


def round_trip_table(path, content, encoding="utf-8"):
    """Writes `content` to `path`, and returns the numbers of column x by row name."""
    path.write_bytes(content.encode(encoding))
    table = tables.read_table(path, lambda cells: "x" in cells, "a column x")
    return {row.cells[0]: table.parse_cell(row, 1, "x") for row in table.rows[1:]}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("pièce", "cp1252"), ("año 5 µm Ø", "cp1252"), ("스터드", "cp949"), ("repère", "utf-8")],
)
def test_names_are_decoded_from_excel_code_pages(tmp_path, name, encoding):
    assert round_trip_table(tmp_path / "t.csv", f"name;x\r\n{name};1,5\r\n", encoding) == {
        name: 1.5
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("separator", "mark"), [",.", ";,", ";.", "\t,", "\t."])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_values_are_independent_of_encoding_separator_and_newline(
    tmp_path, encoding, separator, mark, newline
):
    rng = np.random.default_rng(0)
    values = {f"스터드é{index}": round(rng.normal(0, 300), index % 5) for index in range(20)}
    rows = [f" {name}{separator}{str(value).replace('.', mark)} " for name, value in values.items()]
    lines = ["Line 3, night shift; first try", "", f"Name{separator}X", separator, *rows, "", ""]
    assert round_trip_table(tmp_path / "t.csv", newline.join(lines), encoding) == values


def test_empty_or_missing_cell_is_nan(tmp_path):
    assert all(map(math.isnan, round_trip_table(tmp_path / "t.csv", "n,x\na,\nb\nc,NaN").values()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n,x\na,1\nb,12pc", "line 3: x is '12pc', which is not a number"),
        ("n,x\na,1\nb,12 mm", "line 3: x is in mm, but must be in px"),
        ("n,x\n,mm\nb,12", "line 3: x is in mm, but must be in px"),
        ("n;x\na;1.234 px\nb;5,5 px", "line 2.*decimals or thousands"),
        ("n,x\na,inf", "not a number"),
        ('n,x\na,"1,234"\nb,5', "line 2.*decimals or thousands"),
        ("n;x\na;1.234\nb;5,5", "line 2.*decimals or thousands"),
        ("n,y\na,1", "no header was found.*a column x"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        round_trip_table(tmp_path / "t.csv", content)


def test_writer_escapes_formulas_but_not_numbers(tmp_path):
    path = tmp_path / "t.csv"
    tables.write_table(path, ["a", "b"], [["=1+1", -1.23456], ["x,y", np.nan]])
    assert path.read_text().splitlines() == ["a,b", "'=1+1,-1.2346", '"x,y",']


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x.png", "@a", "a;=1+1", "a\n=1", "a\t-b", "'a"])
def test_escaped_text_starts_no_formula_and_round_trips(tmp_path, text):
    path = tmp_path / "t.csv"
    tables.write_table(path, ["name", "x"], [[text, 1]])
    fields = re.split(r'[,;\t\n"]', path.read_text())
    assert not any(field.startswith(tuple("=+-@")) for field in fields)
    assert tables.read_columns(path, ["name"]).get_column_cells("name") == [text]


def test_three_digit_exponent_and_unicode_minus_are_parsed(tmp_path):
    assert round_trip_table(tmp_path / "t.csv", "n,x\na,1.5e+002\nb,\N{MINUS SIGN}2") == {
        "a": 150,
        "b": -2,
    }


def test_mutated_table_is_finite_or_rejected(tmp_path):
    def check_table(path):
        assert not np.isinf(tables.read_columns(path, ["x", "y"]).parse_columns(["x", "y"])).any()

    path = tmp_path / "t.csv"
    path.write_text('Title\nname;X;y\n"a;b";1,5;-2\nc;;3e2\n')
    fuzz_reader(path, check_table)


@pytest.mark.parametrize(
    "content",
    [
        "x,size_mm\n3 px,24.005 mm\n4px,25.4mm",
        "x;size_mm\n3;24,005\N{NO-BREAK SPACE}mm\n4;Ø25,4",
        "x,size_mm\n3,24005 µm\n4,1 in",
        "x,size_mm\n-,-\n3,24.005\n\uff14,\uff12\uff15\uff0e\uff14\u339c",
        "name,x,size_mm\na,3,24.005\nb,4,25.4\nTotal,7,49.405",
        "X [px],Size (mm)\n3,24.005\n4,25.4",
        "x,size_mm\npx,mm\n3,24.005\n4,25.4",
        "x,size_mm\n-,(cm)\n3,2.4005\n4,25.4 mm",
        "Title,day\nx,size,Remark\n[px],[mm]\n3,24.005,burr\n4,25.4,",
        'Remark,x,size_mm\nUnit,,mm\n"worn, 2 mm",3,24.005\n5,4,25.4',
    ],
)
def test_units_and_remarks_give_the_same_values(tmp_path, content):
    (tmp_path / "t.csv").write_text(content, "utf-8")
    table = tables.read_columns(tmp_path / "t.csv", ["x", "size_mm"])
    values = table.parse_columns(["x", "size_mm"])
    assert values == pytest.approx(np.array([[3, 24.005], [4, 25.4]]))


def test_last_row_named_total_is_data_unless_it_holds_the_sums(tmp_path):
    values = round_trip_table(tmp_path / "t.csv", "n,x\nleft,1\nright,2\ntotal,4")
    assert values == {"left": 1, "right": 2, "total": 4}


def test_index_with_a_unit_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("i,j\n10 mm,0")
    with pytest.raises(InputError, match="line 2: i is in mm, but must be a plain number"):
        tables.read_columns(tmp_path / "t.csv", ["i"]).parse_columns(["i"])


@pytest.mark.parametrize(("name", "prefix"), [("Größe 스터드", "\ufeff"), ("size", "")])
def test_table_has_a_byte_order_mark_for_excel_unless_it_is_ascii(tmp_path, name, prefix):
    tables.write_table(tmp_path / "t.csv", ["name", "x"], [[name, 1]])
    assert (tmp_path / "t.csv").read_bytes().decode() == f"{prefix}name,x\r\n{name},1\r\n"
    assert tables.read_columns(tmp_path / "t.csv", ["name"]).get_column_cells("name") == [name]
