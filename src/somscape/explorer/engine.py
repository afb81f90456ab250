"""The thread that owns a session: it answers its clients, and keeps their frames up to date.

A client sends `{"type": name, "id": number, "version": number, ...}` for any command, and also
"join" (send the whole state), "set_viewport", "acknowledge_frame" and "cancel". It receives "state"
(the parts that changed), then the "reply" to its request, then a "frame" with an image for each
view: a quick one at once, and the final one of all rows when nothing has changed for a moment.
"""

import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from pydantic import TypeAdapter, ValidationError

from somscape._base.errors import InputError
from somscape.explorer.commands import run_command
from somscape.explorer.render import get_render_key, render_frame
from somscape.explorer.serializer import StateSerializer
from somscape.explorer.session import Session
from somscape.explorer.settings import ClientViewport, Json, ViewName
from somscape.plotting.raster import DotRenderer

#: Passes a message and an optional image to one client, from any thread, without blocking.
type Send = Callable[[Json, bytes], object]

_MAX_FRAMES_IN_FLIGHT = 3
_IDLE_SECONDS = 0.1  #: After this long without a change, the final frames are rendered.
_STEP_SECONDS = 1 / 60


@dataclass(eq=False)
class ViewState:
    """One view of one client. `revision` counts the changes of `render_key`."""

    viewport: ClientViewport
    render_key: object = None
    revision: int = 0
    sent_revision: int = 0
    sent_final: bool = True


@dataclass(eq=False)
class Client:
    """One tab or widget, and what it has been sent."""

    send: Send
    views: dict[ViewName, ViewState] = field(default_factory=dict)
    state: Json = field(default_factory=dict)
    replies: list[Json] = field(default_factory=list)
    frames_in_flight: int = 0

    @property
    def is_ready(self) -> bool:
        return self.frames_in_flight < _MAX_FRAMES_IN_FLIGHT

    def flush_replies(self) -> None:
        while self.replies:
            self.send(self.replies.pop(0), b"")


class Engine:
    """Serves one session to any number of clients. Its methods may be called from any thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._serializer, self._renderer = StateSerializer(session), DotRenderer()
        self._clients: list[Client] = []
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._change_time = self._step_time = 0.0
        self._thread = threading.Thread(target=self._run, name="somscape-explorer", daemon=True)
        self._thread.start()

    def receive(self, client: Client, message: object) -> None:
        """Queue a client's message, which need not be valid."""
        values = dict(message) if isinstance(message, dict) else {}
        if values.get("type") == "cancel":
            self._session.cancellation.set()
        self._tasks.put(partial(self._handle_message, client, values))

    def disconnect(self, client: Client) -> None:
        self._tasks.put(partial(self._remove_client, client))

    def call[Result](self, function: Callable[[Session], Result]) -> Result:
        """Return `function(session)`, run between the clients' requests."""
        if not self._thread.is_alive():
            return function(self._session)
        future: Future[Result] = Future()

        def run_task() -> None:
            try:
                future.set_result(function(self._session))
            except Exception as error:
                future.set_exception(error)

        self._tasks.put(run_task)
        return future.result()

    def stop(self) -> None:
        """Finish the queued requests, save the edits, and end the thread."""
        self._tasks.put(self._autosave)
        self._tasks.put(None)
        if not sys.is_finalizing():  # By then the thread is frozen, and would never end.
            self._thread.join()

    def _run(self) -> None:
        timeout: float | None = None
        while True:
            try:
                task = self._tasks.get(timeout=timeout)
                while task is not None:
                    task()
                    task = self._tasks.get_nowait()
                return
            except queue.Empty:
                pass
            try:
                timeout = self._update()
            except Exception as error:  # Such as a deleted input. The next request tries again.
                workspace, timeout = self._session.workspace, None
                stopped = {"running": False, "layout_running": False}
                workspace.training = workspace.training.with_changes(stopped)
                self._broadcast_error(_describe_error(error))

    def _broadcast_error(self, text: str) -> None:
        for client in self._clients:
            client.replies.append({"type": "reply", "id": None, "error": text})
            client.flush_replies()

    def _autosave(self) -> None:
        try:
            self._session.workspace.autosave()
        except Exception as error:
            text = f"Your edits could not be saved. {_describe_error(error)}"
            logging.getLogger("somscape").warning(text)
            self._broadcast_error(text)

    def _remove_client(self, client: Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            self._session.workspace.dragged_ids, self._session.workspace.gate_draft = [], None

    def _handle_message(self, client: Client, values: Json) -> None:
        if client not in self._clients:
            self._clients.append(client)
        message_type, request_id = values.pop("type", None), values.pop("id", None)
        version = values.pop("version", None)
        reply: Json = {"type": "reply", "id": request_id if type(request_id) is int else None}
        try:
            match message_type:
                case "acknowledge_frame":
                    client.frames_in_flight = max(client.frames_in_flight - 1, 0)
                    return
                case "join":
                    client.state, client.frames_in_flight = {}, 0
                    for view in client.views.values():
                        view.render_key = None
                case "cancel":
                    self._session.cancellation.clear()
                case "set_viewport":
                    self._set_viewport(client, values)
                case _:
                    reply["result"] = run_command(self._session, message_type, values, version)
        except Exception as error:
            reply["error"] = _describe_error(error)
        client.replies.append(reply)

    def _set_viewport(self, client: Client, values: Json) -> None:
        name = _VIEW_NAME.validate_python(values.pop("view", None))
        viewport = ClientViewport.model_validate(values)
        client.views.setdefault(name, ViewState(viewport)).viewport = viewport
        if name == "map":
            self._session.workspace.map_viewport = viewport

    def _update(self) -> float | None:
        """Do a little of the pending work. Return the seconds until more is due, or None."""
        workspace = self._session.workspace
        # Withholding replies from a client that lags also paces its requests.
        clients = [client for client in self._clients if client.is_ready]
        views = [
            (client, name, view)
            for client in clients
            for name, view in client.views.items()
            if name in ("map", workspace.pane.name)
        ]
        if workspace.is_running and views and time.monotonic() >= self._step_time + _STEP_SECONDS:
            self._step_time = time.monotonic()
            workspace.run_training_step()
        for client in clients:
            self._send_state(client)
        for client, name, view in views:
            if view.sent_revision != view.revision:
                self._send_frame(client, name, final=False)
                self._change_time = time.monotonic()

        if workspace.is_running:
            return max(self._step_time + _STEP_SECONDS - time.monotonic(), 0) if views else None
        if (timeout := self._change_time + _IDLE_SECONDS - time.monotonic()) > 0:
            return timeout
        if not workspace.dragged_ids:
            self._autosave()
        if not views:
            return None
        pending = [(client, name) for client, name, view in views if not view.sent_final]
        if not pending:
            return None if workspace.projection_cache.prepare_next_chunks(workspace.edit) else 0
        if workspace.projection_cache.project_next_chunks(workspace.edit):
            self._send_state(pending[0][0])
            self._send_frame(*pending[0], final=True)
        return 0

    def _send_state(self, client: Client) -> None:
        for name, view in client.views.items():
            render_key = get_render_key(self._session.workspace, name), view.viewport
            if render_key != view.render_key:
                view.render_key, view.revision = render_key, view.revision + 1
        revisions = {name: view.revision for name, view in client.views.items()}
        state, known = self._serializer.serialize() | {"revisions": revisions}, client.state
        changed = {
            name: part
            for name, part in state.items()
            if name not in known or (part is not known[name] and part != known[name])
        }
        client.state = state
        if changed:
            client.send({"type": "state", "parts": changed}, b"")
        client.flush_replies()

    def _send_frame(self, client: Client, name: ViewName, final: bool) -> None:
        view, workspace = client.views[name], self._session.workspace
        header, image = render_frame(self._renderer, workspace, name, view.viewport, final)
        view.sent_revision, view.sent_final = view.revision, final
        client.frames_in_flight += 1
        client.send({"type": "frame", "revision": view.revision, **header}, image)


_VIEW_NAME: TypeAdapter[ViewName] = TypeAdapter(ViewName)


def _describe_error(error: Exception) -> str:
    """Return the message for the user. An unexpected error is also logged."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"Bad request: {'.'.join(map(str, first['loc']))}: {first['msg']}."
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename or 'A file'}: {error.strerror or error}."
    logging.getLogger("somscape").error("The explorer met an error: %r", error, exc_info=error)
    return f"That failed, and nothing was changed: {error!r}"
