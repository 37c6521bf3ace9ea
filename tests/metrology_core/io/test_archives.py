import numpy as np

from metrology_core.io.archives import ArchiveFormat
from tests.fuzzing import fuzz_reader

ARCHIVE_FORMAT = ArchiveFormat("package", "example", 1, "Write it again")


def test_mutated_archive_is_unchanged_or_rejected(tmp_path):
    def check_archive(path):
        with ARCHIVE_FORMAT.read_archive(path) as (metadata, arrays):
            assert metadata == {"n": 1}
            assert arrays["a"].tolist() == [0, 1, 2]

    path = tmp_path / "a.npz"
    ARCHIVE_FORMAT.write_archive(path, {"n": 1}, {"a": np.arange(3)})
    fuzz_reader(path, check_archive)
