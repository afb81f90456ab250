"""`explore`: opening the explorer in a notebook or in a browser tab."""

import logging
import socket
import sys
import threading
import webbrowser
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from somscape._base.extras import require_extra
from somscape._base.validation import check_count
from somscape.estimators.atlas.estimator import Atlas
from somscape.estimators.base import Data
from somscape.estimators.batch_design import BatchLabels
from somscape.explorer.engine import Engine
from somscape.explorer.handle import Explorer
from somscape.explorer.loading import PathLike, load_data
from somscape.explorer.path_sandbox import PathSandbox
from somscape.explorer.server import Server, create_listener
from somscape.explorer.session import Session


class BrowserExplorer(Explorer):
    """An explorer served to this machine's browsers, at `url`."""

    def __init__(self, session: Session, listener: socket.socket) -> None:
        self._engine = Engine(session)
        self._server = Server(self._engine, listener)
        self._closed = threading.Event()
        self.url = self._server.url

    def show(self) -> None:
        """Open a tab in the default browser."""
        # A browser in the terminal, or one that is slow to start, blocks its caller.
        address = self._server.launch_url
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()

    def wait(self) -> None:
        """Serve until Ctrl-C and close. Edits that were not exported are saved as an atlas."""
        with suppress(KeyboardInterrupt):
            while not self._closed.wait(0.5):  # On Windows an endless wait ignores Ctrl-C.
                pass
        try:
            for path in self._engine.call(lambda s: s.save_unexported(s.workspaces)):
                logging.getLogger("somscape").warning("The edited atlas is saved as %s.", path)
        finally:
            self.close()

    def close(self) -> None:
        """Stop serving."""
        self._server.stop()
        self._engine.stop()
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start_session(
    data: Data,
    atlas: Atlas | PathLike | None = None,
    samples: PathLike | None = None,
    output: PathLike | None = None,
    device: str | None = None,
    read_options: Mapping[str, str] | None = None,
    batches: BatchLabels = None,
) -> Session:
    """Open the data and create the state of an explorer; see `explore`."""
    loaded = load_data(data, atlas, samples, device, read_options, batches)
    if output is not None:
        output = Path(output)
        output.mkdir(parents=True, exist_ok=True)
    return Session(loaded, PathSandbox(loaded.directories, output))


def explore(
    data: Data,
    atlas: Atlas | PathLike | None = None,
    *,
    samples: PathLike | None = None,
    batches: BatchLabels = None,
    output: PathLike | None = None,
    height: int = 680,
    port: int = 0,
    browser: bool = True,
    wait: bool | None = None,
    device: str | None = None,
) -> Explorer:
    """Open the explorer: as a widget in a notebook, and elsewhere in a browser tab.

    Ensures: neither `data` nor `atlas` changes. The result has `atlas`, `selection`, `select` and
    `close`; outside a notebook also `url` and `wait`.

    Parameters
    ----------
    data : an array, a DataFrame, anything that `read` takes or gives, or a results directory
    atlas : Atlas or path, optional
        The map to start from. Of one that is not fitted, the parameters are used.
    samples : path, optional
        A sample sheet, whose columns group the samples.
    batches : optional
        Each row's batch, as for `Atlas.fit`. A new atlas then corrects them.
    output : path, optional
        The directory for exports. By default "somscape-exports", beside the data
        or else in the working directory.
    height : int
        The widget's height in pixels.
    port : int
        The port to serve on; 0 takes any that is free.
    browser : bool
        Whether to open a tab.
    wait : bool, optional
        Whether to return only after Ctrl-C. By default a script that opens a tab waits, since
        the explorer would end with it.
    device : {"cpu", "cuda"}, optional
        Where rows are searched and placed; by default on the atlas's device.
    """
    start = partial(start_session, data, atlas, samples, output, device, batches=batches)
    if _can_show_widgets():
        require_extra("notebook", "anywidget", "the explorer in a notebook")
        from somscape.explorer.widget import ExplorerWidget

        height = check_count(height, "height", 300)
        return ExplorerWidget(start(), height)

    explorer = BrowserExplorer(start(), create_listener(port))
    if browser:
        explorer.show()
    is_script = not ("ps1" in vars(sys) or sys.flags.interactive or _get_shell_module())
    if wait or (wait is None and browser and is_script):
        print(f"Exploring at {explorer.url} until Ctrl-C.", file=sys.stderr)
        explorer.wait()
    elif browser:
        print(f"Exploring at {explorer.url}", file=sys.stderr)
    return explorer


def _get_shell_module() -> str:
    """Return the module of the running IPython shell's class; empty outside IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return "" if shell is None else type(shell).__module__


def _can_show_widgets() -> bool:
    if "marimo" in sys.modules and sys.modules["marimo"].running_in_notebook():
        return True
    # Spyder's console runs a Jupyter kernel, but has no browser to show a widget in.
    module = _get_shell_module()
    return bool(module) and not module.startswith(("IPython.", "spyder_kernels", "_pydev"))
