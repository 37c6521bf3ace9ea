"""The immutable state that commands transform, and its undo history."""

import collections
import dataclasses
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from metrology_core.errors import InputError
from planar_jax.gauging.optics import Body
from planar_jax.gauging.plans import Plan

_MAX_UNDO_STEPS = 500

type NominalSource = Literal["measured", "typed", "unknown"]


class PhotoFile(NamedTuple):
    """One version of a photo: `modified_ns` changes when a camera overwrites the file."""

    path: Path
    modified_ns: int


class Feature(NamedTuple):
    """The editor's record of one characteristic. A `measured` nominal follows the thickness."""

    name: str
    nominal_source: NominalSource = "unknown"


@dataclasses.dataclass(frozen=True, eq=False)
class Document:
    """A plan, and what the editor knows about it beyond the plan file.

    Attributes:
        body: The part model, which equals the plan's if there is a plan.
        plan: None until a drawing is loaded or a photo is traced.
        features: By id. An id survives renaming and undoing, and is never reused.
        clicked_shape_names: The shapes that clicks added, which are removed once unused.
        source_photo: The photo from which the nominal geometry was traced, if that is known.
    """

    body: Body
    plan: Plan | None = None
    features: Mapping[str, Feature] = dataclasses.field(default_factory=dict)
    clicked_shape_names: frozenset[str] = frozenset()
    source_photo: PhotoFile | None = None

    def require_plan(self) -> Plan:
        if not self.plan:
            hint = "Load a drawing, or measure a feature on a photo of a good part"
            raise InputError("The plan", "there is no nominal part yet", hint)
        return self.plan

    def require_feature(self, feature_id: str) -> Feature:
        if feature_id not in self.features:
            reason = "it has been deleted, perhaps in another tab"
            raise InputError("The feature", reason, "Undo that to restore it")
        return self.features[feature_id]

    def replace_feature(self, feature_id: str, feature: Feature) -> "Document":
        return dataclasses.replace(self, features={**self.features, feature_id: feature})

    def replace_plan(self, plan: Plan, nominal_source: NominalSource = "unknown") -> "Document":
        """Returns the document with `plan`. New characteristics get an id and `nominal_source`."""
        ids_by_name = {feature.name: feature_id for feature_id, feature in self.features.items()}
        features = {}
        used_names = {name for names in plan.datum_labels.values() for name in names}
        for name, characteristic in plan.characteristics.items():
            feature_id = ids_by_name.get(name) or uuid.uuid4().hex
            features[feature_id] = self.features.get(feature_id, Feature(name, nominal_source))
            used_names.update(characteristic.required_shape_names)
        unused_names = self.clicked_shape_names - used_names
        shapes = {name: shape for name, shape in plan.shapes.items() if name not in unused_names}
        return dataclasses.replace(
            self,
            body=plan.body,
            plan=dataclasses.replace(plan, shapes=shapes),
            features=features,
            clicked_shape_names=self.clicked_shape_names - unused_names,
        )


class _Step(NamedTuple):
    label: str
    document: Document


class History:
    """The current document, and those that undo and redo restore.

    `revision` increases with every change, so that a page can detect that it is stale.
    """

    def __init__(self, document: Document) -> None:
        self.document = document
        self.revision = 0
        self._undo_steps: collections.deque[_Step] = collections.deque(maxlen=_MAX_UNDO_STEPS)
        self._redo_steps: collections.deque[_Step] = collections.deque()

    @property
    def undo_label(self) -> str:
        return self._undo_steps[-1].label if self._undo_steps else ""

    @property
    def redo_label(self) -> str:
        return self._redo_steps[-1].label if self._redo_steps else ""

    def _switch_document(self, step: _Step, inverse_steps: collections.deque[_Step]) -> None:
        inverse_steps.append(_Step(step.label, self.document))
        self.document = step.document
        self.revision += 1

    def push_document(self, label: str, document: Document) -> None:
        """Makes `document` current, as the result of the command `label`."""
        self._switch_document(_Step(label, document), self._undo_steps)
        self._redo_steps.clear()

    def undo_command(self) -> None:
        if not self._undo_steps:
            raise InputError("Undo", "there is no earlier edit", "Edit the plan first")
        self._switch_document(self._undo_steps.pop(), self._redo_steps)

    def redo_command(self) -> None:
        if not self._redo_steps:
            raise InputError("Redo", "no edit has been undone", "Undo one first")
        self._switch_document(self._redo_steps.pop(), self._undo_steps)
