"""Writes scalar summaries for TensorBoard."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from metrology_core.io.files import convert_write_errors

type ScalarWriter = Callable[[int, Mapping[str, float]], None]


@contextlib.contextmanager
def open_summary_writer(directory: Path, first_step: int) -> Iterator[ScalarWriter]:
    """Yields a function that writes one step's named scalars to an event file in `directory`.

    TensorBoard discards the events of earlier runs from `first_step` on. Writing is synchronous:
    a full disk kills the thread of tensorboardX's `SummaryWriter`, which would block training.
    """

    def write_event(**fields: Any) -> None:
        with convert_write_errors(directory):
            events_writer.write_event(Event(wall_time=time.time(), **fields))
            events_writer.flush()

    def write_scalars(step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        write_event(step=step, summary=Summary(value=values))

    with convert_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        events_writer = EventsWriter(str(directory.absolute() / "events"))
    try:
        write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        yield write_scalars
    finally:
        with contextlib.suppress(OSError):  # every event is flushed, or its error was raised
            events_writer.close()
