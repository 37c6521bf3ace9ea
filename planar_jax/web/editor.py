"""One editing session: the commands that all tabs apply to a shared document."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from metrology_core.errors import InputError
from metrology_core.io.directories import find_images, flatten_paths
from metrology_core.io.files import write_bytes
from planar_jax.cad.reading import Drawing, read_drawing
from planar_jax.gauging.optics import Body, Station
from planar_jax.gauging.plans import Plan
from planar_jax.web import (
    body_commands,
    datum_labels,
    field_commands,
    geometry_commands,
    quantities,
    targets,
    tool_commands,
)
from planar_jax.web.document import Document, History
from planar_jax.web.field_commands import FeatureField, ProfileField
from planar_jax.web.photos import PhotoList
from planar_jax.web.scenes import Scene, build_scene
from planar_jax.web.storage import PlanStorage
from planar_jax.web.tools import TOOLS
from planar_jax.web.views import (
    MAX_CLICKS,
    MAX_UNATTACHED_MEASUREMENTS,
    Click,
    UnattachedMeasurement,
    View,
)


class Outcome(NamedTuple):
    """What a command tells its tab: a message, its new view, and the id of an added feature."""

    message: str = ""
    view: View | None = None
    feature_id: str = ""


def _check_unit(station: Station, path: Path, plan: Plan) -> None:
    # A missing thickness is no error here: the page asks for it.
    dataclasses.replace(plan, body=Body(0)).check_station(station, path)


def _read_uploaded_drawing(
    name: str, content: bytes, unit: str, layers: Sequence[str], thickness_mm: float | None
) -> Drawing:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "drawing.dxf")
        write_bytes(path, content, durable=False)
        try:
            return read_drawing(path, unit, layers, thickness_mm)
        except InputError as error:
            location, reason, hint = (text.replace(str(path), name) for text in error.args)
            hint = hint.replace("--drawing_unit", "the Unit").replace("--layer", "Layers")
            raise InputError(location, reason, hint) from error


class PlanEditor:
    """A command that raises `InputError` changes nothing; any other edit can be undone."""

    def __init__(
        self, station: Station, photos: Sequence[Path], plan_path: Path, body: Body
    ) -> None:
        """`body` overrides the plan's part model, in the fields that it specifies."""
        self.station = station
        self.storage = PlanStorage(plan_path, functools.partial(_check_unit, station, plan_path))
        self.photos = PhotoList(station)
        self.notice = ""  # about the document that the session started with
        try:
            photo_paths = find_images(photos) if photos else []
            for name, path in zip(flatten_paths(photo_paths), photo_paths, strict=True):
                self.photos.add_file(name, path)
            self.photos.check_readable()
            self.history = History(self.storage.read_plan())
            self._restore_draft()
            self._apply_body_flags(body)
        except BaseException:
            self.close()
            raise

    def _restore_draft(self) -> None:
        if draft := self.storage.read_draft():
            self.history.push_document("restore the unsaved edits", draft)
            self.notice = "The unsaved edits of the last session are restored."

    def _apply_body_flags(self, overrides: Body) -> None:
        body = body_commands.override_body(self.document.body, overrides)
        if not self.document.plan:
            body_commands.check_body(self.station, body)
            self.history = History(Document(body))
        elif body != self.document.body:
            message = self._set_body(body, "apply the flags").message
            self.notice = f"{self.notice} The flags have changed the part. {message}".strip()

    def close(self) -> None:
        self.photos.close()
        self.storage.close()

    @property
    def document(self) -> Document:
        return self.history.document

    @property
    def has_unsaved_edits(self) -> bool:
        return self.storage.has_unsaved_edits(self.document)

    def build_scene(self, view: View) -> Scene:
        photo = None if view.photo_id is None else self.photos.get_photo(view.photo_id)
        return build_scene(self.document, self.photos, photo, view.part_index)

    def _record_change(self) -> None:
        self.notice = ""
        self.storage.update_draft(self.document)

    def _apply_document(self, label: str, document: Document) -> None:
        self.history.push_document(label, document)
        self._record_change()

    def _check_revision(self, action: str, revision: int) -> None:
        if revision != self.history.revision:
            reason = "another tab has changed the plan, which is now shown here"
            raise InputError(action, reason, "Check it, and try again")

    def undo_command(self, revision: int) -> Outcome:
        """Undoes the last edit, if the tab has seen it: `revision` is the last that it received."""
        self._check_revision("Undo", revision)
        self.history.undo_command()
        self._record_change()
        return Outcome(f"Undone: {self.history.redo_label}.")

    def redo_command(self, revision: int) -> Outcome:
        self._check_revision("Redo", revision)
        self.history.redo_command()
        self._record_change()
        return Outcome(f"Redone: {self.history.undo_label}.")

    def edit_feature(self, feature_id: str, field: FeatureField, text: str) -> Outcome:
        label = f"set the {field} of {self.document.require_feature(feature_id).name}"
        self._apply_document(
            label, field_commands.edit_feature(self.document, feature_id, field, text)
        )
        return Outcome()

    def delete_feature(self, feature_id: str) -> Outcome:
        name = self.document.require_feature(feature_id).name
        self._apply_document(
            f"delete {name}", field_commands.delete_feature(self.document, feature_id)
        )
        return Outcome(f"Deleted {name}. Undo restores it.")

    def delete_datum(self, label: str) -> Outcome:
        plan = datum_labels.remove_datum(self.document.require_plan(), label)
        self._apply_document(f"delete datum {label}", self.document.replace_plan(plan))
        return Outcome(f"Deleted datum {label}. Undo restores it.")

    def edit_profile(self, field: ProfileField, text: str) -> Outcome:
        label = f"set the profile's {field.replace('_', ' ')}"
        self._apply_document(label, field_commands.edit_profile(self.document, field, text))
        return Outcome()

    def _set_body(self, body: Body, label: str) -> Outcome:
        body_commands.check_body(self.station, body)
        document, message = body_commands.set_body(self.document, self.station, self.photos, body)
        self._apply_document(label, document)
        return Outcome(message)

    def edit_body(self, field: Literal["thickness", "edges"], text: str) -> Outcome:
        if field == "edges":
            body = dataclasses.replace(self.document.body, edges=text)
        else:
            height_mm = quantities.parse_quantity("Thickness", text, "mm")
            body = dataclasses.replace(self.document.body, height_mm=height_mm)
            self.station.check_body(body)
        return self._set_body(body, f"set the {field}")

    def add_click(self, view: View, click: Click) -> Outcome:
        """Adds a click to those of the view's tool, and finishes the tool if it needs no more."""
        if not view.tool or len(view.clicks) == MAX_CLICKS:
            reason = f"no tool is chosen, or it has {MAX_CLICKS} clicks already"
            raise InputError("The click", reason, "Choose a tool")
        tool = TOOLS[view.tool]
        if not view.clicks:  # the first click selects one of several parts
            part_index = targets.find_clicked_part(self.build_scene(view), click)
            view = view.model_copy(update={"part_index": part_index})
        view = view.model_copy(update={"clicks": [*view.clicks, click]})
        if tool.is_repeating or len(view.clicks) < len(tool.snap_kinds):
            targets.resolve_clicks(self.build_scene(view), tool, view.clicks)
            return Outcome(view=view)
        return self.finish_tool(view)

    def finish_tool(self, view: View) -> Outcome:
        """Adds what the view's clicks select to the plan, or else to its unattached ones."""
        if not view.tool or len(view.clicks) < len(TOOLS[view.tool].snap_kinds):
            raise InputError("The tool", "it needs more clicks", "Click another edge")
        tool, scene = TOOLS[view.tool], self.build_scene(view)
        clicked_targets = targets.resolve_clicks(scene, tool, view.clicks)
        finished_view = view.model_copy(update={"clicks": []})
        addition = tool_commands.add_to_plan(scene, tool.measurement, clicked_targets)
        if not addition:
            targets.fit_unattached(scene, view.tool, view.clicks)
            measurement = UnattachedMeasurement(tool=view.tool, clicks=view.clicks)
            unattached = [*view.unattached, measurement][-MAX_UNATTACHED_MEASUREMENTS:]
            message = "This is not on the edges of the plan's part, so it is only measured here."
            return Outcome(message, finished_view.model_copy(update={"unattached": unattached}))
        document, name = addition
        message = f"Added {name}."
        if scene.photo and not self.document.plan:
            message += f" The part in {scene.photo.name} is now the nominal part."
        new_ids = document.features.keys() - self.document.features.keys()
        self._apply_document(f"add {name}", document)
        return Outcome(message, finished_view, min(new_ids, default=""))

    def suggest_plan(self, view: View, tolerance: str) -> Outcome:
        if self.document.plan:
            raise InputError("The plan", "it has a nominal part", "Add features by clicking")
        scene = self.build_scene(view)
        value = quantities.parse_symmetric_tolerance("Tolerance", tolerance, self.station.unit)
        plan = scene.require_teacher().first_plan(value)
        assert scene.photo
        self._apply_document(
            f"teach from {scene.photo.name}",
            geometry_commands.start_from_photo(plan, scene.photo.file),
        )
        return Outcome(f"The part in {scene.photo.name} is now the nominal part.")

    def load_drawing(
        self, name: str, content: bytes, tolerance: str, unit: str = "", layers: str = ""
    ) -> Outcome:
        """Replaces the plan by that of the DXF file `content`. Commas separate the `layers`."""
        if not self.station.calibration:
            reason = "a drawing is in mm, and the photos are in pixels"
            raise InputError(name, reason, "Start view with --calibration")
        value = quantities.parse_symmetric_tolerance("Tolerance", tolerance, "mm")
        if value is None:
            reason = "the drawing's own tolerances are not read"
            raise InputError("Tolerance", reason, "Type the general tolerance")
        layer_names = list(filter(None, map(str.strip, layers.split(","))))
        height_mm = self.document.body.height_mm
        drawing = _read_uploaded_drawing(name, content, unit.strip(), layer_names, height_mm)
        document = geometry_commands.start_from_drawing(
            self.document, drawing, value, self.station.pixel_size
        )
        self._apply_document(f"load {name}", document)
        return Outcome(drawing.format_summary())

    def retrace_part(self, view: View) -> Outcome:
        """Replaces the nominal geometry by the part that `view` shows."""
        self.document.require_plan()
        scene = self.build_scene(view)
        if not (scene.photo and scene.pose and scene.result) or scene.result.is_turned_over:
            reason = "the photo does not show the plan's part face up"
            raise InputError("Retrace", reason, "Open a photo of a good part")
        shot = self.photos.get_shot(scene.photo, self.document.body)
        document = geometry_commands.retrace_part(
            self.document, shot, scene.pose, scene.photo.file, scene.photo.name
        )
        self._apply_document(f"retrace from {scene.photo.name}", document)
        return Outcome(f"The part in {scene.photo.name} is now the nominal part.")

    def save_plan(self) -> Outcome:
        self.storage.save_plan(self.document)
        self.notice = ""
        return Outcome(f"Saved in {self.storage.path}.")

    def keep_draft(self) -> str:
        """Returns where the unsaved edits are, or raises `InputError` if they cannot be kept."""
        self.storage.write_draft(self.document)
        return (
            f"{self.storage.path} does not have your last edits. They are in "
            f"{self.storage.draft_path}: run view again to restore and save them."
        )

    def overwrite_plan(self) -> Outcome:
        """Saves over a file that another program has changed, and keeps a copy of that file."""
        self.document.require_plan()
        if not self.storage.has_conflict():
            return self.save_plan()
        backup_path = self.storage.back_up_conflict()
        return Outcome(f"{self.save_plan().message} The other version is in {backup_path}.")

    def reload_plan(self) -> Outcome:
        self._apply_document("load the saved plan", self.storage.read_plan())
        return Outcome(f"Loaded {self.storage.path}. Undo restores your edits.")
