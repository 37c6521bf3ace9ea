"""The exposure and gamma under which master parts were measured."""

from typing import NamedTuple


class MasterResponse(NamedTuple):
    """The medians of the masters' `EdgeResponse` fields. The defaults are of a linear camera.

    `asymmetry` is None if the masters were clipped, which hides it.
    """

    dark_level: float = 0.05
    gain: float = 1.0
    clipping_shift_px: float = 0.0
    clipped_fraction: float = 0.0
    asymmetry: float | None = 0.0
