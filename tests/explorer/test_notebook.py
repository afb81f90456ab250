import json
import os
import secrets
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import somscape

pytest.importorskip("anywidget")
pytest.importorskip("jupyterlab")

CELLS = [
    "import somscape\nexplorer = somscape.explore('data', 'a.somscape', height=480)\nexplorer",
    "import numpy\nnumpy.save('selection', explorer.selection)\n"
    "explorer.atlas.save('b.somscape')\nprint('saved', len(explorer.selection))",
]


@pytest.fixture
def notebook_url(browser, files, atlas, tmp_path):
    """Start a JupyterLab with settings of its own, and give the address of a notebook in it."""
    atlas.save(tmp_path / "a.somscape")
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {
        "cells": [{**empty, "source": source} for source in CELLS],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "nbformat": 4,
        "nbformat_minor": 4,
    }
    (tmp_path / "map.ipynb").write_text(json.dumps(notebook))
    token, directory = secrets.token_hex(16), tmp_path / "jupyter"
    variables = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        # These three would each use the network.
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | dict.fromkeys(variables, str(directory)) | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        try:
            while not list(directory.glob("jpserver-*-open.html")):
                assert process.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            port = json.loads(next(directory.glob("jpserver-*.json")).read_text())["port"]
            yield f"http://127.0.0.1:{port}/doc/tree/map.ipynb?token={token}"
        finally:
            process.terminate()


def test_the_widget_is_edited_in_jupyterlab_and_read_from_python(
    notebook_url, page, driver, atlas, table, tmp_path
):
    page.set_viewport_size({"width": 1500, "height": 1000})
    page.goto(notebook_url)
    page.get_by_text("(ipykernel) | Idle").wait_for()
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    driver.wait_until_drawn()

    start = atlas.positions_[0]
    driver.click("Edit the map")
    driver.drag([start, start + 0.5])
    driver.press("a")  # To JupyterLab this means a new cell.
    assert page.locator(".jp-Cell").count() == len(CELLS)
    mask = atlas.labels_ == (atlas.landmark_clusters_[0] + 1) % 3
    driver.enclose_points(atlas.transform(table)[mask])
    driver.click("Plot", "radio")
    assert driver.get_frame("plot")["row_count"] == len(table)

    page.locator(".jp-Cell .cm-content").last.click()
    page.keyboard.press("Control+Enter")
    page.get_by_text("saved 1000").wait_for()
    assert_array_equal(np.load(tmp_path / "selection.npy"), np.flatnonzero(mask))
    assert_allclose(somscape.load(tmp_path / "b.somscape").positions_[0], start + 0.5, atol=0.15)


def test_marimo_gets_a_widget(monkeypatch, table, atlas):
    import anywidget

    monkeypatch.setitem(sys.modules, "marimo", SimpleNamespace(running_in_notebook=lambda: True))
    widget = somscape.explore(table, atlas)
    widget.close()
    assert isinstance(widget, anywidget.AnyWidget)


def test_spyder_gets_an_address_without_blocking(monkeypatch, capsys, table, atlas):
    shell_class = type("SpyderShell", (), {"__module__": "spyder_kernels.console.shell"})
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=shell_class))
    monkeypatch.setattr("webbrowser.open", lambda url: None)
    with somscape.explore(table, atlas) as explorer:
        assert explorer.url in capsys.readouterr().err
