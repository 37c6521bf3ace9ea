"""Runs a page's commands and Python examples in this process, with shortened training."""

import contextlib
import http.client
import io
import os
import re
import tomllib
import urllib.parse
from pathlib import Path
from unittest import mock

import filelock

from diss_jax import configs
from metrology_core.cli import application
from planar_jax.web.server import EditorServer
from tests.docs import static_checks
from tests.docs.pages import iterate_snippets, parse_command
from tests.helpers import TINY_OVERRIDES

# Enough training to reproduce the tutorial's verdicts.
_STATION_OVERRIDES = {"precise.steps": 500, "precise.rounds": 1, "runtime.loader": "memory"}
_USER_LABEL_OVERRIDES = {
    **_STATION_OVERRIDES,
    "precise.steps": 200,
    "precise.widths": (16, 24),
    "precise.views": 0,
}
_RENDERED_OVERRIDES = {
    **{key: value for key, value in TINY_OVERRIDES.items() if key not in ("method", "studs.alpha")},
    **_USER_LABEL_OVERRIDES,
    "studs.unlabelled": 40,
    "precise.steps": 10,
    "precise.renders": 6,
    "precise.templates": False,
}
_DISTANCE_NETWORK_OVERRIDES = {
    "runtime.loader": "memory",
    "rig.positions": 4,
    "model.widths": (16, 8),
    "training.batch_size": 64,
    "training.epochs": 5,
    "study.folds": 2,
    "study.position_folds": 0,
    "study.regulariser_folds": 0,
}
# These precede a page's flags, which therefore take precedence.
_DEFAULT_FLAGS_BY_COMMAND = {
    "diss_jax.main demo": ["--labelled=6"],
    "diss_jax.main compare": ["--types=B", "--alphas=0.05,0.1", "--seeds=1"],
}
_NON_EXECUTABLE_LANGUAGES = ("csv", "text")


def _shorten_command(words):
    """Returns a faster form of a command, and whether its training is too short to converge."""
    args = parse_command(words)
    if "config" not in args:
        overrides = {}
    elif words[2] == "planar_jax.main":
        overrides = _DISTANCE_NETWORK_OVERRIDES
    elif getattr(args, "labels", None):
        overrides = _STATION_OVERRIDES if args.lights else _USER_LABEL_OVERRIDES
    else:
        overrides = _RENDERED_OVERRIDES
    default_flags = _DEFAULT_FLAGS_BY_COMMAND.get(" ".join(words[2:4]), [])
    override_flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    is_undertrained = overrides in (_DISTANCE_NETWORK_OVERRIDES, _RENDERED_OVERRIDES)
    return [*words[:4], *default_flags, *words[4:], *override_flags], is_undertrained


def _serve_one_request(server):
    """Simulates a user of `view`, who opens the page and then presses Ctrl-C."""
    with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as connection:
        connection.request("GET", urllib.parse.urlsplit(server.url).path)
        server.handle_request()
        assert b"page.js" in connection.getresponse().read()
    raise KeyboardInterrupt


def _run_command(command):
    """Returns the command's standard output, after checking its exit code and output files."""
    words, is_undertrained = _shorten_command(command.words)
    args = parse_command(words)
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        mock.patch("webbrowser.open"),
        mock.patch.object(EditorServer, "serve_forever", _serve_one_request),
    ):
        exit_code = application.run_command(args)
    expected_codes = (0, 1) if is_undertrained else (command.expected_exit_code,)
    assert exit_code in expected_codes, f"exit code {exit_code} is not in {expected_codes}"
    output = stdout.getvalue()
    assert output.strip()
    output_paths = [getattr(args, flag, None) for flag in ("out", "workdir", "save_points")]
    output_paths += re.findall(r"^Report: (.+)", output, re.M)
    for path in map(Path, filter(None, output_paths)):
        assert any(path.iterdir()) if path.is_dir() else path.stat().st_size
    return output


def _run_python(source):
    """Executes an example or a config file, and returns its standard output."""
    overrides = _USER_LABEL_OVERRIDES
    if "train_on_studs" in source:
        overrides = _RENDERED_OVERRIDES | {"method": "diss"}
    short_config = configs.parse_config(configs.get_config(), overrides).to_config_dict()
    namespace = {}
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        mock.patch.object(configs, "get_config", return_value=short_config),
        mock.patch.dict(os.environ),
    ):
        exec(source, namespace)
    if "get_config" in namespace:
        configs.parse_config(namespace["get_config"]())
    output = stdout.getvalue()
    assert bool(output) == ("print(" in source), output
    assert not re.search(r"\bnan\b", output), output
    return output


def run_snippet(snippet):
    """Runs or checks `snippet`, and returns its standard output. An unknown kind fails."""
    if snippet.language == "python":
        return _run_python(snippet.text)
    if snippet.language == "toml":
        assert tomllib.loads(snippet.text)
    elif snippet.language not in _NON_EXECUTABLE_LANGUAGES:
        assert snippet.language == "sh", f"unknown block language {snippet.language!r}"
        if snippet.words[0] == "cd":
            os.chdir(*snippet.words[1:])
        elif check_command := static_checks.find_static_check(snippet.words):
            check_command(snippet.words)
        else:
            return _run_command(snippet)
    return ""


def run_page(page, directory):
    """Runs every snippet of `page` in `directory`, and returns their standard output."""
    output = ""
    with contextlib.chdir(directory):
        for snippet in iterate_snippets(page):
            try:
                output += run_snippet(snippet)
            except BaseException as error:
                error.add_note(f"In {page}: {snippet.text}")
                raise
    return output


def get_stud_demo_directory(tmp_path_factory):
    """Returns the stud tutorial's output directory, which all pytest workers share: copy it."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    demo_directory = base_directory / "stud_demo"
    with filelock.FileLock(base_directory / "stud_demo.lock"):
        if not demo_directory.exists():
            tutorial_directory = tmp_path_factory.mktemp("tutorial")
            run_page("docs/tutorials/studs.md", tutorial_directory)
            (tutorial_directory / "stud_demo").rename(demo_directory)
    return demo_directory
