"""The failures that a user can act on, and the exit code of each outcome."""

import enum


class ExitCode(enum.IntEnum):
    """The exit status of a command."""

    SUCCESS = 0
    NEEDS_REVIEW = 1  # the command finished, but some result is not `ok` or not a pass
    BAD_INPUT = 2
    STOPPED = 3
    TRAINING_FAILED = 4
    INTERNAL_ERROR = 70  # EX_SOFTWARE in sysexits.h; Python's own code, 1, would mean a failed part


class MetrologyError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_code: ExitCode


class InputError(MetrologyError):
    """An invalid file or setting. Its message is "location: reason. hint."."""

    exit_code = ExitCode.BAD_INPUT

    def __init__(self, location: object, reason: str, hint: str) -> None:
        super().__init__(str(location), reason, hint)

    def __str__(self) -> str:
        return "{}: {}. {}.".format(*self.args)


class TrainingError(MetrologyError):
    """Training failed; the last valid checkpoint is still on disk."""

    exit_code = ExitCode.TRAINING_FAILED


class StoppedError(MetrologyError):
    """The job was interrupted and can be resumed."""

    exit_code = ExitCode.STOPPED


def check_version(
    location: object, stored_version: object, supported_version: int, package: str
) -> None:
    """Raises `InputError` if a file's format version is not the one that `package` reads."""
    if stored_version != supported_version:
        reason = (
            f"format {stored_version!s:.20} is not supported; "
            f"this version reads format {supported_version}"
        )
        raise InputError(location, reason, f"Upgrade {package}")


def get_first_line(error: BaseException) -> str:
    """Returns the first line of a library's error message, truncated to 200 characters."""
    return str(error).partition("\n")[0][:200]
