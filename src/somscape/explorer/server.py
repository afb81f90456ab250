"""The connector for a browser tab: a web server that only this machine's user can reach."""

import asyncio
import json
import secrets
import socket
import threading
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from somscape._base.errors import InputError
from somscape.explorer.assets import load_static_files
from somscape.explorer.engine import Client, Engine
from somscape.explorer.settings import Json

_LOOPBACK = "127.0.0.1"
_LOCAL_NAMES = (_LOOPBACK, "localhost", "[::1]")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_listener(port: int) -> socket.socket:
    """Return a socket that listens on loopback; port 0 takes any that is free."""
    try:
        return socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port} ({error}). Choose another.") from error


class Server:
    """Serves the viewer from a thread of its own, until `stop`.

    Attributes
    ----------
    url : the address, with the token that every request needs.
    launch_url : an address that redirects there once. A browser is started with this one, since
        other users of the machine can read its command line.
    """

    def __init__(self, engine: Engine, listener: socket.socket) -> None:
        self._engine = engine
        self._token = secrets.token_urlsafe(24)
        self._launch_token: str | None = secrets.token_urlsafe(24)
        origin = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        self.url, self.launch_url = f"{origin}/{self._token}/", f"{origin}/{self._launch_token}/"
        routes = [
            Route("/{token}/", self._serve_file),
            WebSocketRoute("/{token}/socket", self._handle_websocket),
            Route("/{token}/{name}", self._serve_file),
        ]
        self._app = Starlette(routes=routes)
        config = uvicorn.Config(
            self._authorize,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    async def _authorize(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, token = Headers(scope=scope), scope["path"].lstrip("/").partition("/")[0]
        host = headers.get("host", "")
        # Host may have any port, so that an SSH tunnel may use another.
        is_local = host in _LOCAL_NAMES or host.rpartition(":")[0] in _LOCAL_NAMES
        is_same_origin = is_local and headers.get("origin", f"http://{host}") == f"http://{host}"
        if is_same_origin and _is_token(token, self._token):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocket(scope, receive, send).close()
        elif is_same_origin and _is_token(token, self._launch_token):
            self._launch_token = None
            await RedirectResponse(f"/{self._token}/", headers=_HEADERS)(scope, receive, send)
        else:
            message = "Open the whole address that somscape printed, on the machine where it runs."
            await PlainTextResponse(message, 403, _HEADERS)(scope, receive, send)

    async def _serve_file(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in load_static_files():
            return PlainTextResponse("Not found.", 404, _HEADERS)
        return Response(load_static_files()[name], 200, _HEADERS, _MEDIA_TYPES[Path(name).suffix])

    async def _handle_websocket(self, connection: WebSocket) -> None:
        await connection.accept()
        loop = asyncio.get_running_loop()
        send_queue: asyncio.Queue[bytes] = asyncio.Queue()

        def enqueue_message(message: Json, image: bytes) -> None:
            header = json.dumps(message, separators=(",", ":"), allow_nan=False).encode()
            with suppress(RuntimeError):  # The server has stopped.
                payload = len(header).to_bytes(4) + header + image
                loop.call_soon_threadsafe(send_queue.put_nowait, payload)

        async def send_messages() -> None:
            with suppress(WebSocketDisconnect, RuntimeError):  # The tab has closed.
                while True:
                    await connection.send_bytes(await send_queue.get())

        client, sender = Client(enqueue_message), asyncio.create_task(send_messages())
        try:
            while (event := await connection.receive())["type"] == "websocket.receive":
                self._engine.receive(client, _parse_json(event.get("text") or ""))
        finally:
            sender.cancel()
            self._engine.disconnect(client)


def _is_token(candidate: str, token: str | None) -> bool:
    return token is not None and secrets.compare_digest(candidate.encode(), token.encode())


def _parse_json(text: str) -> object:
    """Return a message's content, or None for the engine to refuse if it is not JSON."""
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return None
