import http.client
import json
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import somscape

VIEWPORT = {"type": "set_viewport", "view": "map", "x": 0, "y": 0, "width": 80, "height": 60}
VIEWPORT |= {"x_scale": 5, "y_scale": 5}


def http_get(url, **headers):
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc, timeout=30)
    connection.request("GET", address.path, headers=headers)
    response = connection.getresponse()
    response.read()
    connection.close()
    return response


def open_socket(url, **options):
    address = urlsplit(url)
    tcp_socket = socket.create_connection(
        (address.hostname, address.port)
    )  # Bypasses proxy settings.
    return connect(url.replace("http", "ws", 1) + "socket", sock=tcp_socket, **options)


def receive_message(connection, message_type):
    while True:
        payload = connection.recv(timeout=60)
        message = json.loads(payload[4 : 4 + int.from_bytes(payload[:4])])
        if message["type"] == message_type:
            return message


def send_request(connection, message):
    connection.send(message if isinstance(message, str | bytes) else json.dumps(message))
    return receive_message(connection, "reply")


def test_every_request_needs_the_token(explorer):
    origin = f"http://{urlsplit(explorer.url).netloc}"
    assert origin.startswith("http://127.0.0.1:")
    assert http_get(explorer.url).status == http_get(explorer.url + "viewer.js").status == 200
    assert "default-src 'self'" in http_get(explorer.url).headers["Content-Security-Policy"]
    for path in ("/", "/viewer.js", "/wrong/", "/wrong/viewer.js", "/%C3%A9/"):
        assert http_get(origin + path).status == 403
    for name in ("engine.py", "..%2Fengine.py", "../server.py"):
        assert http_get(explorer.url + name).status == 404
    with pytest.raises(InvalidStatus, match="403"):
        open_socket(origin + "/wrong/")


def test_another_host_or_origin_is_refused_even_with_the_token(explorer):
    port = urlsplit(explorer.url).port
    assert http_get(explorer.url, Host=f"localhost:{port}").status == 200
    for host in (f"other.invalid:{port}", "localhost.other.invalid", ""):
        assert http_get(explorer.url, Host=host).status == 403
    for origin in ("http://other.invalid", "null", f"http://127.0.0.1:{port + 1}"):
        assert http_get(explorer.url, Origin=origin).status == 403
        with pytest.raises(InvalidStatus, match="403"):
            open_socket(explorer.url, origin=origin)


def test_the_address_given_to_the_browser_works_once(explorer):
    address = explorer._server.launch_url
    assert http_get(address).headers["Location"] == urlsplit(explorer.url).path
    assert http_get(address).status == 403


MALFORMED_MESSAGES = [
    "",
    "{",
    b"\xff\x00",
    "[" * 100_000,
    [1, 2],
    {"type": ["move_landmarks"]},
    {"type": "__init__"},
    {"type": "move_landmarks"},
    {"type": "move_landmarks", "ids": [-1], "positions": [[0, 0]]},
    {"type": "move_landmarks", "ids": [0], "positions": [[float("nan"), 0]]},
    {"type": "move_landmarks", "ids": [0, 1], "positions": [[0, 0]]},
    {"type": "pin_landmarks", "ids": []},
    {**VIEWPORT, "width": 10**9},
    {**VIEWPORT, "view": "absent"},
    {"type": "set_pane", "x": "kind"},
    {"type": "set_style", "by": "column", "column": "absent"},
    {"type": "set_style", "sequential": "absent"},
    {"type": "set_style", "by": "difference", "first": 9},
    {"type": "set_training", "alpha": "0.1"},
    {"type": "set_cut", "n_clusters": 0},
    {"type": "set_name", "ids": [0], "name": "\ud800"},
    {"type": "set_column", "name": "alpha", "transform": "asinh", "parameters": [-1]},
    {"type": "write_export", "export_type": "selection", "name": "x.csv"},
    {"type": "undo"},
    {"type": "clear_selection", "session": 1},
]


def test_a_malformed_message_gets_an_error_and_ends_nothing(explorer, caplog):
    with open_socket(explorer.url) as connection:
        for message in MALFORMED_MESSAGES:
            assert send_request(connection, message)["error"], message
        connection.send(json.dumps({"type": "join", "id": 5}))
        assert receive_message(connection, "state")["parts"]["history"]["undo"] is None
        assert receive_message(connection, "reply") == {"type": "reply", "id": 5}
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_an_edit_reaches_every_client_in_a_quick_and_then_a_final_frame(explorer):
    with open_socket(explorer.url) as editor, open_socket(explorer.url) as observer:

        def receive_frame():
            frame = receive_message(observer, "frame")
            observer.send('{"type": "acknowledge_frame"}')
            return frame["revision"], frame["final"]

        send_request(observer, VIEWPORT)
        assert [receive_frame(), receive_frame()] == [(1, False), (1, True)]
        send_request(editor, {"type": "set_cut", "n_clusters": 5})
        assert len(receive_message(observer, "state")["parts"]["clusters"]) == 5
        assert [receive_frame(), receive_frame()] == [(2, False), (2, True)]


def test_a_port_in_use_is_a_clear_error(explorer, table, atlas):
    with pytest.raises(somscape.InputError, match="Cannot listen on port"):
        somscape.explore(table, atlas, browser=False, port=urlsplit(explorer.url).port)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_prints_its_address_and_keeps_edits_when_stopped(files, tmp_path):
    arguments = ["explore", *files, "--no-browser", "-o", tmp_path / "out"]
    with subprocess.Popen(
        [sys.executable, "-m", "somscape", *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            with open_socket(process.stdout.readline().strip()) as connection:
                connection.send(json.dumps({"type": "join"}))
                ids = receive_message(connection, "state")["parts"]["landmarks"]["ids"]
                receive_message(connection, "reply")
                send_request(connection, {"type": "set_name", "ids": ids[:5], "name": "Kept"})
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert somscape.load(tmp_path / "out" / "edited.somscape").populations_ == ("Kept",)
