"""Serves the plan editor on the loopback interface, under a secret URL prefix."""

import contextlib
import inspect
import secrets
import socketserver
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, override
from wsgiref import simple_server

import bottle
import pydantic

from metrology_core.errors import InputError
from metrology_core.validation import Schema, convert_validation_error
from planar_jax.web import targets
from planar_jax.web.canvas_state import Json, serialise_target
from planar_jax.web.editor import Outcome, PlanEditor
from planar_jax.web.page_state import build_page_state, build_session_state
from planar_jax.web.photos import encode_photo_png
from planar_jax.web.tools import TOOLS
from planar_jax.web.views import Click, View

_HOST = "127.0.0.1"
_MAX_UPLOAD_BYTES = 1_000_000_000
_POLL_GAUGING_S = 0.3
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}

type _Handler = Callable[..., Any]

_validate_strictly = pydantic.validate_call(config=pydantic.ConfigDict(strict=True))


class _SilentRequestHandler(simple_server.WSGIRequestHandler):
    @override
    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Request(Schema):
    """The tab's view, and the keyword arguments of the command."""

    view: View = View()
    arguments: dict[str, Any] = pydantic.Field({})


def _validate_call(action: str, handler: _Handler, arguments: object) -> Any:
    """Returns `handler(**arguments)`, or aborts with status 400 if their types are wrong."""
    if not isinstance(arguments, dict):
        raise bottle.HTTPError(400, f"{action}: the request body is not a JSON object.")
    try:
        return handler(**arguments)
    except pydantic.ValidationError as error:
        message = str(convert_validation_error(error, arguments, action))
        # A JSON key may hold a lone surrogate, which UTF-8 cannot encode.
        raise bottle.HTTPError(400, message.encode(errors="replace").decode()) from error


def _list_commands(editor: PlanEditor) -> dict[str, _Handler]:
    """Returns a validating handler for each command, by its name, which is also its URL."""

    def get_state() -> Outcome:
        return Outcome()

    handlers: list[_Handler] = [
        get_state,
        editor.add_click,
        editor.finish_tool,
        editor.edit_feature,
        editor.delete_feature,
        editor.delete_datum,
        editor.edit_profile,
        editor.edit_body,
        editor.suggest_plan,
        editor.retrace_part,
        editor.undo_command,
        editor.redo_command,
        editor.save_plan,
        editor.overwrite_plan,
        editor.reload_plan,
    ]
    return {handler.__name__: _validate_strictly(handler) for handler in handlers}


def _read_upload() -> tuple[str, bytes]:
    """Returns the name and the content of the file that is the request's body."""
    name, size = bottle.request.query.name, bottle.request.content_length
    if size > _MAX_UPLOAD_BYTES:
        reason = f"the file has {size:,} bytes, and the limit is {_MAX_UPLOAD_BYTES:,}"
        raise InputError(name, reason, "Give a smaller file")
    return name, bottle.request.body.read()


def _convert_input_errors(route: _Handler) -> _Handler:
    """A bottle plugin that returns the message of an `InputError` as the JSON key `error`."""

    def run_route(**url_arguments: str) -> Any:
        try:
            return route(**url_arguments)
        except InputError as error:
            return {"error": str(error)}

    return run_route


def _build_app(editor: PlanEditor, url_prefix: str, lock: threading.Lock) -> bottle.Bottle:
    app = bottle.Bottle()
    app.install(_convert_input_errors)
    commands = _list_commands(editor)
    poll_lock = threading.Lock()

    @app.hook("after_request")
    def add_headers() -> None:
        bottle.response.headers.update(_HEADERS)

    @app.get(rf"{url_prefix}<name:re:|[a-z_]+\.js|page\.css>")
    def get_static_file(name: str) -> bottle.HTTPResponse:
        # Windows may register .js as text/plain, which browsers refuse as a module.
        mimetype = "text/javascript" if name.endswith(".js") else True
        return bottle.static_file(name or "page.html", _STATIC_DIRECTORY, mimetype)

    @app.get(f"{url_prefix}photo/<photo_id:int>")
    def get_photo(photo_id: int) -> bytes:
        bottle.response.content_type = "image/png"
        try:
            return encode_photo_png(editor.photos.get_photo(photo_id))
        except InputError as error:
            raise bottle.HTTPError(404, "The photo cannot be read.") from error

    @app.post(f"{url_prefix}poll")
    def poll_session() -> Json:
        with poll_lock:  # documents are immutable, so edits need not wait for this
            editor.photos.gauge_pending(editor.document, _POLL_GAUGING_S)
        with lock:
            return build_session_state(editor)

    @_validate_strictly
    def serialise_preview(view: View, click: Click) -> Json:
        scene = editor.build_scene(view)
        kind = TOOLS[view.tool].get_snap_kind(len(view.clicks)) if view.tool else "edge"
        return serialise_target(scene, targets.resolve_click(scene, kind, click))

    @app.post(f"{url_prefix}preview_click")
    def preview_click() -> Json:
        with lock:
            return _validate_call("preview_click", serialise_preview, bottle.request.json)

    @app.post(f"{url_prefix}upload_photo")
    def upload_photo() -> Json:
        upload = _read_upload()
        with lock:
            return {"photo_id": editor.photos.add_upload(*upload)}

    @app.post(f"{url_prefix}load_drawing")
    def load_drawing() -> Json:
        upload, query = _read_upload(), bottle.request.query
        with lock:
            outcome = editor.load_drawing(*upload, query.tolerance, query.unit, query.layers)
        return {"message": outcome.message}

    @app.post(f"{url_prefix}<action:re:{'|'.join(commands)}>")
    def run_command(action: str) -> Json:
        """Returns the tab's state after the command, with its error message if it is refused."""
        request = _validate_call(action, _Request, bottle.request.json)
        handler, view, arguments = commands[action], request.view, request.arguments
        if "view" in inspect.signature(handler).parameters:
            arguments = arguments | {"view": view}
        with lock:
            try:
                outcome = _validate_call(action, handler, arguments)
            except InputError as error:
                return build_page_state(editor, view) | {"error": str(error)}
            state = build_page_state(editor, outcome.view or view)
        return state | {"message": outcome.message, "added_feature_id": outcome.feature_id}

    return app


class EditorServer(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    """An HTTP server whose `url` neither other local users nor other web pages can guess."""

    daemon_threads = True
    request_queue_size = 64  # a browser requests all of the page's modules at once

    def __init__(self, editor: PlanEditor, port: int = 0) -> None:
        self._editor = editor
        self._lock = threading.Lock()
        try:
            super().__init__((_HOST, port), _SilentRequestHandler)
        except (OSError, OverflowError) as error:
            raise InputError("--port", f"{port} cannot be used", "Give another, or none") from error
        url_prefix = f"/{secrets.token_urlsafe(16)}/"
        self.set_app(_build_app(editor, url_prefix, self._lock))
        self.url = f"http://{_HOST}:{self.server_port}{url_prefix}"

    def serve_until_interrupted(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            self.serve_forever()

    @override
    def server_close(self) -> None:
        super().server_close()
        with self._lock:  # a command in progress finishes, and writes its draft
            self._editor.close()
