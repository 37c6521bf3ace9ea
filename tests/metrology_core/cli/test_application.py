"""The conversion of a command's outcome to its exit code."""

import argparse

from metrology_core.cli import application


def divide_by_zero(_):
    return 1 / 0


def test_internal_error_exits_with_70_and_prints_its_traceback(capsys):
    assert application.run_command(argparse.Namespace(run=divide_by_zero)) == 70
    stderr = capsys.readouterr().err
    for text in ("Internal error", "Traceback", "in divide_by_zero", "ZeroDivisionError"):
        assert text in stderr
