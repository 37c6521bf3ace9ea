"""Static checks for the documented commands that a test cannot run."""

import argparse
import os
import re
import runpy
import subprocess
import tomllib
from unittest import mock

import pytest

from metrology_core import __version__
from tests.docs.pages import ROOT, parse_command, split_commands

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
_WHEEL_NAME = f"{_PROJECT['name'].replace('-', '_')}-{__version__}-py3-none-any.whl"


class _ArgumentsParsed(Exception):
    """Stops a benchmark after it has parsed its arguments."""


def _check_project_names(words):
    """Asserts that the files, extras and wheel in a command belong to the project."""
    line = " ".join(words)
    for name in re.findall(r"\b\w+\.(?:txt|toml)\b|\.ci/\w+", line):
        assert (ROOT / name).is_file(), name
    extra_lists = re.findall(r"\[([\w,]+)\]", line) + re.findall(r"--extra (\w+)", line)
    extras = {extra for extra_list in extra_lists for extra in extra_list.split(",")}
    assert extras <= set(_PROJECT["optional-dependencies"])
    assert set(re.findall(r"[^/ ]+\.whl", line)) <= {_WHEEL_NAME}


def _check_make_target(words):
    process = subprocess.run([*words, "--dry-run"], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def _check_benchmark_flags(words):
    module, *flags = words[words.index("-m") + 1 :]
    path = ROOT.joinpath(*module.split("."))
    script_path = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    original_parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        original_parse_args(parser, flags)
        raise _ArgumentsParsed

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.dict(os.environ),
        pytest.raises(_ArgumentsParsed),
    ):
        runpy.run_path(str(script_path), run_name="__main__")


def _check_remote_commands(words):
    scripts = (word.removeprefix("--command=") for word in words if word.startswith("--command="))
    for script in scripts:
        for command in split_commands(script.replace("&&", "\n")):
            if "diss_jax.main" in command.words:
                parse_command(command.words)
            else:
                _check_project_names(command.words)


# Each comment gives the reason why the matching commands are not run.
_CHECKS_BY_PATTERN = {
    r"python3 -m venv |source |pip |uv pip ": _check_project_names,  # installs from a registry
    r"make ": _check_make_target,  # installs, then takes minutes or runs these tests
    r"\.ci/": _check_project_names,  # as for make
    r"(\w+=\S+ |taskset -c \S+ )*\S*python -m benchmarks\.": _check_benchmark_flags,  # slow
    r"gcloud |git archive ": _check_remote_commands,  # needs a cloud machine
    r".* --(coordinator|distributed)\b": parse_command,  # waits for other hosts
    r".*gs://": parse_command,  # needs a bucket
}


def find_static_check(words):
    """Returns the check for a command that cannot be run, or None if it must be run."""
    line = " ".join(words)
    for pattern, check_command in _CHECKS_BY_PATTERN.items():
        if re.match(pattern, line, re.S):
            return check_command
    return None
