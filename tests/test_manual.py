"""The manual's examples run, and its reference misses no public name."""

import inspect
import re
import shutil
from pathlib import Path

import pytest

import somscape
from somscape.cli.app import main

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.chdir(folder)
        main(["demo", "-o", "demo"])
    assert not ended.value.code
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_the_examples_of_a_page_run(page, demo, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "work"))
    text, names = page.read_text("utf-8"), {"__name__": "manual"}
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], page, "exec"), names)
    assert names.keys() - {"__name__", "__builtins__"}


@pytest.mark.parametrize("name", sorted(set(somscape.__all__) - {"InputError", "kernels"}))
def test_the_reference_gives_each_public_signature(name):
    parameters = inspect.signature(getattr(somscape, name)).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert f"`{name}{plain}`" in (ROOT / "docs" / "api.md").read_text("utf-8")


@pytest.mark.parametrize("name", sorted(set(somscape.__all__) - {"InputError", "kernels"}))
def test_public_methods_can_be_introspected(name):
    """An unquoted annotation that only mypy imports would raise a NameError here."""
    public = getattr(somscape, name)
    methods = [m for key, m in inspect.getmembers(public, inspect.isfunction) if key[0] != "_"]
    assert all(isinstance(inspect.signature(f), inspect.Signature) for f in [public, *methods])
