"""The page's tools: what each one adds to a plan, and what its clicks select."""

from typing import NamedTuple

DATUM = "datum"


class Tool(NamedTuple):
    """One button of the toolbar.

    Attributes:
        group: The toolbar's tab.
        measurement: A key of `MEASUREMENTS` or `CALLOUTS`, or `DATUM`.
        snap_kinds: For each click, a key of `PROMPTS`.
        is_repeating: Whether the last click may be repeated, until the user finishes.
    """

    group: str
    measurement: str
    snap_kinds: tuple[str, ...]
    is_repeating: bool = False

    def get_snap_kind(self, click_index: int) -> str:
        return self.snap_kinds[min(click_index, len(self.snap_kinds) - 1)]


PROMPTS = {
    "position": "an edge, a corner or a circle's centre (Alt: any point)",
    "circle": "a circle or an arc",
    "line": "a straight edge",
    "edge": "a straight or round edge",
}
TOOLS = {
    "Diameter": Tool("Size", "diameter", ("circle",)),
    "Radius": Tool("Size", "radius", ("circle",)),
    "Width": Tool("Size", "width", ("line", "line")),
    "Distance": Tool("Size", "distance", ("position", "position")),
    "Centre distance": Tool("Size", "distance", ("circle", "circle")),
    "To a line": Tool("Size", "distance", ("line", "position")),
    "Slot length": Tool("Size", "length", ("circle", "circle")),
    "Angle": Tool("Size", "angle", ("line", "line")),
    "Roundness": Tool("Form", "roundness", ("circle",)),
    "Straightness": Tool("Form", "straightness", ("line",)),
    "Concentricity": Tool("Form", "concentricity", ("circle", "circle")),
    "Inscribed diameter": Tool("Form", "inscribed_diameter", ("circle",)),
    "Circumscribed diameter": Tool("Form", "circumscribed_diameter", ("circle",)),
    "Datum": Tool("Datums", DATUM, ("edge",)),
    "Width as datum": Tool("Datums", DATUM, ("line", "line")),
    "Position": Tool("Callouts", "position", ("edge",)),
    "Slot position": Tool("Callouts", "position", ("line", "line")),
    "Hole pattern": Tool("Callouts", "position", ("circle", "circle"), is_repeating=True),
    "Profile": Tool("Callouts", "profile", ("edge",), is_repeating=True),
    "Parallelism": Tool("Callouts", "parallelism", ("line",)),
    "Perpendicularity": Tool("Callouts", "perpendicularity", ("line",)),
    "Angularity": Tool("Callouts", "angularity", ("line",)),
}
