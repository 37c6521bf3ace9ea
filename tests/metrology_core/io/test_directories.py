import unicodedata
from pathlib import Path

from metrology_core.io import directories


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def find_media_names(directory):
    return [path.relative_to(directory).as_posix() for path in directories.find_media(directory)]


def test_natural_sort_is_numeric_and_case_insensitive():
    expected = ["09.png", "9.png", "10.png", "a.2.png", "A.10.png", "light1.png", "Light2.png"]
    names = sorted(set(expected), key=lambda name: directories.get_natural_sort_key(Path(name)))
    assert names == expected


def test_hidden_system_and_overlay_files_are_skipped(tmp_path):
    create_files(tmp_path, "10.PNG", "2.png", "sub/1.jpg", "Thumbs.db", "desktop.ini", "._2.png")
    create_files(tmp_path, ".hidden/1.png", "@eaDir/2.png/thumb.jpg", "out-overlays/2.jpg")
    assert find_media_names(tmp_path) == ["2.png", "10.PNG", "sub/1.jpg"]


def test_symlinks_are_followed_without_cycles(tmp_path):
    create_files(tmp_path, "in/a/1.png", "away/2.png", "other/3.png")
    targets_by_link = {"in/a/b": "away", "away/back": "in/a", "in/up": ".", "in/me": "in/me"}
    for link, target in targets_by_link.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert find_media_names(tmp_path / "in") == ["a/1.png", "a/b/2.png"]


def test_path_resolves_in_either_unicode_form(tmp_path):
    create_files(tmp_path, "왼쪽/" + unicodedata.normalize("NFD", "é.png"))
    for form in ("NFC", "NFD"):
        path = tmp_path / unicodedata.normalize(form, "왼쪽/é.png")
        assert directories.resolve_unicode_path(path).is_file()


def test_every_file_that_may_hold_a_photo_is_found(tmp_path, monkeypatch):
    expected_names = ["1.png", "2.mp4", "3", "4.png.bak", "5.zip", "6", "7"]
    for name in (*expected_names[:5], "Thumbs.db", "rig.npz", "~$lock.xlsb", "utf16.txt"):
        (tmp_path / name).write_bytes(bytes(8))
    (tmp_path / "README").write_text("Lot 7")
    (tmp_path / "6").symlink_to(tmp_path / "unmounted")
    create_files(tmp_path, "7/unlistable.png", "done")
    list_entries = Path.iterdir

    def deny_listing(directory):
        if directory.name == "7":
            raise PermissionError(13, "Permission denied")
        return list_entries(directory)

    monkeypatch.setattr(Path, "iterdir", deny_listing)
    assert [path.name for path in directories.find_possible_photos([tmp_path])] == expected_names
