"""The open photos, and the verdict of each under the current plan."""

import collections
import dataclasses
import functools
import itertools
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2

from metrology_core.errors import InputError
from metrology_core.images import read_sensor_image
from metrology_core.io.files import write_bytes
from metrology_core.measurement import verdicts
from planar_jax.edges import normalise_brightness
from planar_jax.gauging.optics import Body, MeasurementImage, Station
from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.teaching import Teacher
from planar_jax.reports import overlays
from planar_jax.web.document import Document, PhotoFile

_CACHED_PHOTO_COUNT = 2


class Photo(NamedTuple):
    id: int
    name: str
    file: PhotoFile


class Summary(NamedTuple):
    """A photo's entry in the list: the verdict of its worst part, as `gauge` would give it."""

    verdict: str
    description: str


@dataclasses.dataclass(frozen=True)
class GaugedPhoto:
    """The results of a document on a photo, or the `error` that prevents them."""

    summary: Summary
    shot: MeasurementImage | None = None
    results: tuple[InspectionResult, ...] = ()
    error: InputError | None = None


class _Measurement(NamedTuple):
    shot: MeasurementImage
    key: tuple
    results: list[InspectionResult]


def get_current_file(path: Path) -> PhotoFile:
    try:
        return PhotoFile(path, path.stat().st_mtime_ns)
    except OSError:  # reading reports the cause
        return PhotoFile(path, 0)


def _describe_results(results: Sequence[InspectionResult]) -> str:
    """Returns the only result's summary, or else the count of each verdict, the worst first."""
    if len(results) == 1:
        return overlays.format_heading(results)
    counts = collections.Counter(result.verdict or "no limits" for result in results)
    by_severity = verdicts.FAIL, verdicts.CANNOT_TELL, verdicts.PASS, "no limits"
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in by_severity if counts[verdict])


def encode_photo_png(photo: Photo) -> bytes:
    image = normalise_brightness(read_sensor_image(photo.file.path)[0])
    return cv2.imencode(".png", cv2.convertScaleAbs(image, alpha=255))[1].tobytes()


class PhotoList:
    """Photos by id. Only the last few are held in memory, with a summary of each other one."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._entries: list[tuple[str, Path]] = []  # an id is an index
        self._summaries: dict[int, tuple[Photo, Document, Summary]] = {}
        self._last_measurement: _Measurement | None = None
        self._upload_directory = tempfile.TemporaryDirectory()
        cache = functools.lru_cache(_CACHED_PHOTO_COUNT)
        self.get_shot = cache(self._prepare_shot)
        self.get_teacher = cache(self._build_teacher)
        self.get_results = cache(functools.partial(self._gauge_photo, use_cache=True))

    def close(self) -> None:
        self._upload_directory.cleanup()

    def list_photos(self) -> list[Photo]:
        return list(map(self.get_photo, range(len(self._entries))))

    def get_photo(self, photo_id: int) -> Photo:
        if not 0 <= photo_id < len(self._entries):
            raise InputError("The page", f"there is no photo {photo_id}", "Load it again")
        name, path = self._entries[photo_id]
        return Photo(photo_id, name, get_current_file(path))

    def add_file(self, name: str, path: Path) -> int:
        """Returns the new photo's id."""
        self._entries.append((name, path.absolute()))
        return len(self._entries) - 1

    def add_upload(self, name: str, content: bytes) -> int:
        """Stores `content` until `close`. `name` is only displayed, and is never part of a path."""
        path = Path(self._upload_directory.name, uuid.uuid4().hex)
        write_bytes(path, content, durable=False)
        used_names = {used_name for used_name, _ in self._entries}
        names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        return self.add_file(next(name for name in names if name not in used_names), path)

    def check_readable(self) -> None:
        """Raises the first photo's `InputError` if there are photos, and none can be read."""
        errors = []
        for _, path in self._entries:
            try:
                read_sensor_image(path)
                return
            except InputError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _prepare_shot(self, photo: Photo, body: Body) -> MeasurementImage:
        return self._station.shot(photo.file.path, body, photo.name)

    def _build_teacher(self, photo: Photo, body: Body) -> Teacher:
        return Teacher(self.get_shot(photo, body), photo.name)

    def _reuse_or_gauge(self, plan: Plan, shot: MeasurementImage) -> list[InspectionResult]:
        """Returns the results of `plan`. Most edits of limits and names need no new edges."""
        key = plan.build_measurement_key(shot.optics.pixel_size)
        last = self._last_measurement
        if last and last.shot is shot and last.key == key:
            return list(map(plan.rejudge_result, last.results))
        results = plan.gauge_parts(shot)
        self._last_measurement = _Measurement(shot, key, results)
        return results

    def _measure_photo(self, photo: Photo, document: Document, use_cache: bool) -> GaugedPhoto:
        plan = document.plan
        shot = (self.get_shot if use_cache else self._prepare_shot)(photo, document.body)
        if not plan:
            return GaugedPhoto(Summary("", ""), shot)
        results = self._reuse_or_gauge(plan, shot) if use_cache else plan.gauge_parts(shot)
        verdict = verdicts.get_worst_verdict(result.verdict for result in results)
        summary = Summary(verdict, _describe_results(results))
        return GaugedPhoto(summary, shot, tuple(results))

    def _gauge_photo(self, photo: Photo, document: Document, use_cache: bool) -> GaugedPhoto:
        try:
            return self._measure_photo(photo, document, use_cache)
        except InputError as error:
            location, reason, hint = error.args
            is_unreadable = location == str(photo.file.path)
            description = "unreadable" if is_unreadable else "cannot be measured"
            # The message names an upload as the user does, and not by its temporary path.
            named_error = InputError(photo.name if is_unreadable else location, reason, hint)
            return GaugedPhoto(Summary(verdicts.CANNOT_TELL, description), error=named_error)

    def record_summary(self, photo: Photo, document: Document, summary: Summary) -> None:
        self._summaries[photo.id] = photo, document, summary

    def get_summary(self, photo: Photo, document: Document) -> Summary | None:
        """Returns None unless this version of `photo` has been gauged under `document`."""
        entry = self._summaries.get(photo.id)
        return entry[2] if entry and entry[:2] == (photo, document) else None

    def compute_summary(self, photo: Photo, document: Document) -> Summary:
        summary = self.get_summary(photo, document)
        if not summary:
            summary = self._gauge_photo(photo, document, use_cache=False).summary
            self.record_summary(photo, document, summary)
        return summary

    def gauge_pending(self, document: Document, duration_s: float) -> None:
        """Gauges photos that have no summary under `document`, until `duration_s` has passed."""
        photos = [photo for photo in self.list_photos() if not self.get_summary(photo, document)]
        deadline = time.monotonic() + duration_s
        for photo in photos:
            self.compute_summary(photo, document)
            if time.monotonic() > deadline:
                return
