import importlib
import re
import shlex
from unittest import mock

import pytest

from tests.docs.pages import MAIN_MODULES, PAGES, iterate_snippets, parse_command

MAX_HELP_LINES = 40
SUBCOMMANDS = [
    (module, name)
    for module in MAIN_MODULES
    for name in importlib.import_module(module).commands.__all__
]
ROOT_COMMANDS = [(module,) for module in MAIN_MODULES]
DOCUMENTED_COMMANDS = [
    snippet.words
    for page in PAGES
    for snippet in iterate_snippets(page)
    if snippet.language == "sh"
]


def get_flag_values(words):
    return vars(parse_command(words)) | {"parser": None}


@pytest.mark.slow
@pytest.mark.parametrize("command", ROOT_COMMANDS + SUBCOMMANDS, ids=" ".join)
def test_help_is_within_line_limit_and_its_example_is_documented(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        parse_command(["python", "-m", *command, "--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= MAX_HELP_LINES
    assert len(lines[0]) <= 100
    assert not lines[1]
    (example,) = (shlex.split(line)[1:] for line in lines if line.startswith("example: "))
    assert tuple(example[2 : 2 + len(command)]) == command
    documented_values = [
        get_flag_values(words) for words in DOCUMENTED_COMMANDS if words[:3] == example[:3]
    ]
    assert get_flag_values(example) in documented_values


@pytest.mark.parametrize("command", SUBCOMMANDS, ids=" ".join)
def test_help_lists_every_flag(command):
    with (
        mock.patch("argparse.ArgumentParser.print_help", autospec=True) as print_help,
        pytest.raises(SystemExit),
    ):
        parse_command(["python", "-m", *command, "--help"])
    (parser,) = print_help.call_args.args
    flags = {flag for action in parser._actions for flag in action.option_strings}
    listed_flags = re.findall(r"^  (?:(-h), )?(--\w+)", parser.format_help(), re.M)
    assert flags == {flag for spellings in listed_flags for flag in spellings if flag}
