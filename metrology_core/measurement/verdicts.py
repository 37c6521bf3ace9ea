"""Conformance decisions for measured values with standard deviations, and their formatting."""

import collections
import math
from collections.abc import Iterable

from metrology_core.errors import ExitCode

PASS = "pass"
FAIL = "fail"
CANNOT_TELL = "cannot tell"
_BY_SEVERITY = (FAIL, CANNOT_TELL, PASS)
GUARD_SIGMAS = 2.0  # the guard band on either side of a limit, in standard deviations


def compute_verdict(
    value: float, sigma: float, lower: float = -math.inf, upper: float = math.inf
) -> str:
    """Returns `PASS` or `FAIL`, or `CANNOT_TELL` if `value` is within a limit's guard band.

    A NaN `value` or `sigma` gives `CANNOT_TELL`. Any other value without limits gives "".
    """
    if math.isnan(value) or math.isnan(sigma):
        return CANNOT_TELL
    if lower == -math.inf and upper == math.inf:
        return ""
    margin = min(value - lower, upper - value)
    guard_band = GUARD_SIGMAS * sigma
    if margin >= guard_band:
        return PASS
    return FAIL if margin < -guard_band else CANNOT_TELL


def get_worst_verdict(verdicts: Iterable[str]) -> str:
    """Returns the first of `FAIL`, `CANNOT_TELL` and `PASS` that is in `verdicts`, or ""."""
    distinct_verdicts = set(verdicts)
    return next((verdict for verdict in _BY_SEVERITY if verdict in distinct_verdicts), "")


def format_measurement(value: float, sigma: float, unit: str) -> str:
    """Returns "value ± sigma unit" to two significant digits of `sigma`, within 3 to 7 decimals."""
    decimals = min(max(1 - math.floor(math.log10(max(1e-6, sigma))), 3), 7)
    return f"{value:.{decimals}f} ± {sigma:.{decimals}f} {unit}"


def format_verdict_counts(verdicts: collections.Counter[str], worst_first: bool = False) -> str:
    """Returns text such as "6 pass, 1 fail", with the most frequent or the worst verdict first."""
    counts = verdicts.most_common()
    if worst_first:
        counts.sort(key=lambda item: (*_BY_SEVERITY, "").index(item[0]))
    return ", ".join(f"{count} {verdict or 'with no limits to meet'}" for verdict, count in counts)


def get_exit_code(verdicts: Iterable[str]) -> ExitCode:
    """Returns `NEEDS_REVIEW` if any verdict is `FAIL` or `CANNOT_TELL`, otherwise `SUCCESS`."""
    needs_review = get_worst_verdict(verdicts) in (FAIL, CANNOT_TELL)
    return ExitCode.NEEDS_REVIEW if needs_review else ExitCode.SUCCESS
