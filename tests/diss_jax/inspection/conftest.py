"""Fixtures on the files that the stud tutorial's commands produce."""

import shutil

import pytest

from tests.docs.runner import get_stud_demo_directory


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    copy_directory = tmp_path_factory.mktemp("station") / "demo"
    return shutil.copytree(get_stud_demo_directory(tmp_path_factory), copy_directory)
