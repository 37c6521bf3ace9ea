import errno
import re

import pytest

from metrology_core.errors import InputError
from metrology_core.io import files


@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(OSError(errno.ENOSPC, "No space left"), InputError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_failed_write_keeps_old_file_and_leaves_no_temporary(tmp_path, failure, expected_error):
    path = tmp_path / "a.txt"
    files.write_text(path, "old")
    with pytest.raises(expected_error), files.open_atomic_writer(path) as file:
        file.write(b"new")
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_file_over_size_limit_is_rejected(tmp_path):
    path = tmp_path / "big"
    path.write_bytes(b"x" * 11)
    with pytest.raises(InputError, match="11 bytes, and the limit is 10"):
        files.read_bytes(path, 10)


@pytest.mark.parametrize("text", ["Seë Démö,1", "名前,x", "a,é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_unicode_text_is_not_decoded_as_code_page(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_text(text, encoding)
    assert files.read_text(tmp_path / "t.csv", 100) == text


WESTERN_NAMES = (
    "Größe Maß Länge Höhe Prüfer Außen-Ø Weiß Übermaß Öl größer pièce repère côté épaisseur "
    "œil Muñoz Ángel peça posição São Søren Åsa Björn città µm 5° ±0,1 Ø12 m² 20°C „gut“ é"
)
KOREAN_NAMES = "스터드 부품 길이 측정자 김철수 이영희 높이 직경 외경 내경 볼트 너트 비고 불량 양품"
JAPANESE_NAMES = "名前 部品 長さ 測定者 山田 スタッド 先端 直径 外径 ボルト 高さ 備考 厚さ 佐藤"
STUDY_ROWS = "".join(f"{part},A,{trial},10.0{part}\r\n" for part in range(30) for trial in "123")


def find_garbled_texts(path, texts, encoding):
    def round_trip_text(text):
        path.write_bytes(text.encode(encoding))
        return files.read_text(path, 10**6)

    return [text[:60] for text in texts if round_trip_text(text) != text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "template",
    [
        "name;x\r\n{};1,5\r\n",
        "part,operator,trial,{}\r\n" + 9 * STUDY_ROWS,
        STUDY_ROWS + "1,{},1,2",
        STUDY_ROWS.replace("A", "{0}"),
    ],
    ids=["short", "heading", "last_row", "every_row"],
)
def test_one_name_is_decoded_in_western_and_unicode_encodings(tmp_path, template, encoding):
    names = WESTERN_NAMES.split()
    if encoding != "cp1252":
        names += f"{KOREAN_NAMES} {JAPANESE_NAMES} Füße ≤0.1 ölçü Łódź Длина 孔径".split()
    assert not find_garbled_texts(tmp_path / "t.csv", map(template.format, names), encoding)


def test_names_are_decoded_in_the_korean_code_page(tmp_path):
    names = KOREAN_NAMES.split()
    texts = [f"name;x\r\n{name};1,5\r\n" for name in names] + [
        "part,operator,value\r\n"
        + "".join(f"{part},{name},10.0{part}\r\n" for part in range(10) for name in operators)
        for operators in zip(names, names[1:], names[2:], strict=False)
    ]
    texts += [STUDY_ROWS.replace("A", name) for name in names]
    assert not find_garbled_texts(tmp_path / "t.csv", texts, "cp949")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_name_at_the_end_of_a_large_file_is_decoded(tmp_path, encoding):
    assert not find_garbled_texts(tmp_path / "t.csv", [STUDY_ROWS * 400 + "Länge,1"], encoding)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        pytest.param(
            "name;x\nFüße;1",
            "cp1252",
            marks=pytest.mark.xfail(strict=True, reason="the bytes are valid Korean too"),
        ),
        (9 * STUDY_ROWS + "Größe", "cp1252"),
    ],
    ids=["valid_korean", "beyond_sample"],
)
def test_only_name_in_an_ambiguous_file_is_decoded(tmp_path, text, encoding):
    assert not find_garbled_texts(tmp_path / "t.csv", [text], encoding)


def test_numbers_are_read_from_japanese_code_page(tmp_path):
    for name in JAPANESE_NAMES.split():
        (tmp_path / "t.csv").write_text(f"name;x\n{name};1,5", "cp932")
        assert re.fullmatch("name;x\n[^;]+;1,5", files.read_text(tmp_path / "t.csv", 100))
