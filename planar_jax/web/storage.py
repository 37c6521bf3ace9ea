"""The files of an editing session: the plan, and the draft that holds its unsaved edits."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from metrology_core.errors import InputError
from metrology_core.io import files
from metrology_core.validation import Schema, check_format_version, validate_mapping
from planar_jax.gauging import plan_file
from planar_jax.gauging.optics import Body
from planar_jax.gauging.plan_schema import parse_plan
from planar_jax.gauging.plans import Plan
from planar_jax.web.document import Document, NominalSource, PhotoFile

DRAFT_VERSION = 1


class _DraftSchema(Schema):
    """A draft is JSON, which is never valid TOML, so no command can take it for a plan."""

    format_version: int
    plan_sha256: str  # of the plan file that the edits started from; empty if there was none
    plan: dict[str, Any]
    nominal_sources: dict[str, NominalSource]
    clicked_shapes: list[str]
    source_photo: Any  # a path need not be valid Unicode, which pydantic requires of `str`
    source_modified_ns: int


@functools.lru_cache(2)
def _convert_to_json(document: Document) -> str:
    """Returns the plan as its file would hold it, without the keys whose value is None."""

    def remove_omitted_keys(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: remove_omitted_keys(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    return json.dumps(
        document.plan and remove_omitted_keys(plan_file.serialise_plan(document.plan))
    )


def _lock_plan(path: Path) -> filelock.BaseFileLock:
    """Returns the held lock that keeps a second process from overwriting this one's draft."""
    digest = hashlib.sha256(bytes(path.resolve())).hexdigest()
    lock_path = files.get_cache_directory() / "plan-locks" / digest
    lock = filelock.FileLock(lock_path, thread_local=False)
    with files.convert_write_errors(lock_path):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            hint = "Use that page, or press Ctrl-C in its terminal"
            raise InputError(path, "another view command is editing the plan", hint) from None
    return lock


class PlanStorage:
    """Reads and writes one plan file and its draft, and detects changes by other programs."""

    def __init__(self, path: Path, check_plan: Callable[[Plan], None]) -> None:
        self.path = path
        self._check_plan = check_plan
        self.draft_path = Path(f"{path}.draft")
        self.draft_error = ""  # why the draft lacks the latest edit
        self._saved_json = ""
        self._saved_digest = ""
        self._lock = _lock_plan(path)

    def close(self) -> None:
        self._lock.release()

    def _hash_plan_file(self) -> str:
        return files.hash_file(self.path).hex() if self.path.is_file() else ""

    def _record_saved_document(self, document: Document, digest: str) -> None:
        self._saved_json = _convert_to_json(document)
        self._saved_digest = digest

    def read_plan(self) -> Document:
        """Returns the file's plan, if there is a file, and makes it the base of further edits."""
        digest = self._hash_plan_file()
        document = Document(Body())
        if self.path.exists():
            plan = plan_file.load(self.path)
            self._check_plan(plan)
            document = document.replace_plan(plan)
        self._record_saved_document(document, digest)
        return document

    def has_conflict(self) -> bool:
        """Returns whether the file has changed since the version that the edits started from."""
        try:
            return self._hash_plan_file() not in ("", self._saved_digest)
        except InputError:  # another program holds the file
            return True

    def has_unsaved_edits(self, document: Document) -> bool:
        if not document.plan:
            return False
        return _convert_to_json(document) != self._saved_json or not self.path.exists()

    def read_draft(self) -> Document | None:
        """Returns the document that an earlier session left unsaved, if there is one."""
        if not self.draft_path.exists():
            return None
        location = str(self.draft_path)
        try:
            values = files.read_json(self.draft_path)
            check_format_version(values, location, DRAFT_VERSION, "planar_jax")
            draft = validate_mapping(_DraftSchema, values, location)
            plan = parse_plan(draft.plan, location)
        except InputError as error:
            hint = "Move this draft aside or delete it, to open the saved plan"
            raise InputError(location, error.args[1], hint) from error
        self._check_plan(plan)
        self._saved_digest = draft.plan_sha256
        source_photo = None
        if draft.source_photo:
            source_photo = PhotoFile(Path(str(draft.source_photo)), draft.source_modified_ns)
        clicked_names = frozenset(draft.clicked_shapes)
        document = Document(Body(), None, {}, clicked_names, source_photo).replace_plan(plan)
        for feature_id, feature in document.features.items():
            source = draft.nominal_sources.get(feature.name, "unknown")
            document = document.replace_feature(feature_id, feature._replace(nominal_source=source))
        return document

    def write_draft(self, document: Document) -> None:
        source_path, source_modified_ns = document.source_photo or ("", 0)
        draft = {
            "format_version": DRAFT_VERSION,
            "plan_sha256": self._saved_digest,
            "plan": json.loads(_convert_to_json(document)),
            "nominal_sources": dict(document.features.values()),
            "clicked_shapes": sorted(document.clicked_shape_names),
            "source_photo": str(source_path),
            "source_modified_ns": source_modified_ns,
        }
        files.write_json(self.draft_path, draft)

    def update_draft(self, document: Document) -> None:
        """Writes the draft, or deletes it if nothing is unsaved. A failure sets `draft_error`."""
        self.draft_error = ""
        try:
            if self.has_unsaved_edits(document):
                self.write_draft(document)
            else:
                with files.convert_write_errors(self.draft_path):
                    self.draft_path.unlink(missing_ok=True)
        except InputError as error:
            self.draft_error = str(error)

    def save_plan(self, document: Document) -> None:
        """Writes the plan if it differs from the file, which must not have changed meanwhile."""
        plan = document.require_plan()
        if self.has_conflict():
            reason = "the file has changed since the editor opened it"
            raise InputError(self.path, reason, "Load that version, or overwrite it")
        if self.has_unsaved_edits(document):
            plan_file.save(plan, self.path)
            self._record_saved_document(document, self._hash_plan_file())
        self.update_draft(document)

    def back_up_conflict(self) -> Path:
        """Copies the changed file, so that `save_plan` may replace it, and returns the copy."""
        candidates = (Path(f"{self.path}.{number}.bak") for number in itertools.count(1))
        backup_path = next(path for path in candidates if not path.exists())
        with files.open_reader(self.path) as file:
            files.write_bytes(backup_path, file.read())
        try:
            self.read_plan()
        except InputError:  # `plan_file.save` updates only a valid plan
            with files.convert_write_errors(self.path):
                self.path.unlink()
        return backup_path
