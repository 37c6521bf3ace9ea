"""The state of one browser tab. Each request carries it, so tabs share only the document."""

from typing import Annotated

import pydantic

from metrology_core.validation import NonNegativeNumber, Number, Schema
from planar_jax.web.tools import TOOLS

MAX_CLICKS = 200
MAX_UNATTACHED_MEASUREMENTS = 20


def _check_tool_name(name: str) -> str:
    if name not in TOOLS:
        raise ValueError("the name of a tool")
    return name


_ToolName = Annotated[str, pydantic.AfterValidator(_check_tool_name)]


class Click(Schema):
    """A pixel of the scene. With a `radius_px` of 0, a position does not snap."""

    x: Number
    y: Number
    radius_px: NonNegativeNumber = 6.0

    @property
    def pixel(self) -> complex:
        return complex(self.x, self.y)


class UnattachedMeasurement(Schema):
    """A measurement that is not on the plan's part, and so cannot be found in another photo."""

    tool: _ToolName
    clicks: list[Click] = pydantic.Field(min_length=1, max_length=2)


class View(Schema):
    """What a tab shows, and the clicks that it has collected.

    Attributes:
        photo_id: None for the nominal part.
        part_index: The part whose features are shown; None for the worst.
        tool: None while clicks only select.
        clicks: Those of `tool` that do not yet complete a feature.
        unattached: Stored as clicks, so that the values follow the thickness.
    """

    photo_id: int | None = None
    part_index: int | None = None
    tool: _ToolName | None = None
    clicks: list[Click] = pydantic.Field(default=[], max_length=MAX_CLICKS)
    unattached: list[UnattachedMeasurement] = pydantic.Field(
        default=[], max_length=MAX_UNATTACHED_MEASUREMENTS
    )
