"""The connector for notebooks: the viewer as a widget."""

from functools import partial

import anywidget
import traitlets

from somscape.explorer.assets import load_static_files
from somscape.explorer.engine import Client, Engine
from somscape.explorer.handle import Explorer
from somscape.explorer.session import Session
from somscape.explorer.settings import Json


class ExplorerWidget(Explorer, anywidget.AnyWidget):
    """Carries messages between an engine and each view of this widget."""

    _esm = load_static_files()["widget.js"]
    _sources = traitlets.Dict(load_static_files()).tag(sync=True)
    height = traitlets.Int(680).tag(sync=True)

    def __init__(self, session: Session, height: int) -> None:
        self._engine = Engine(session)
        super().__init__(height=height)
        self._clients: dict[str, Client] = {}
        self.on_msg(self._receive)

    def close(self) -> None:
        """Remove the widget from the notebook, and end its thread."""
        self._engine.stop()
        super().close()

    def _receive(self, _widget: object, content: object, _buffers: object) -> None:
        if not isinstance(content, dict):
            return
        client_id, message = str(content.get("client")), content.get("message")
        if client_id not in self._clients:
            self._clients[client_id] = Client(partial(self._send_to_client, client_id))
        if message is None:
            self._engine.disconnect(self._clients.pop(client_id))
        else:
            self._engine.receive(self._clients[client_id], message)

    def _send_to_client(self, client_id: str, message: Json, image: bytes) -> None:
        self.send({"client": client_id, "message": message}, [image] if image else None)
