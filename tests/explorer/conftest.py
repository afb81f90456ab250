import numpy as np
import pandas as pd
import pytest

import somscape
from somscape.cli.app import main
from somscape.explorer.commands import run_command
from somscape.explorer.launch import start_session

GROUP_ROWS = 1000


@pytest.fixture(scope="session")
def table():
    """Three separated groups of rows, in order; group i is high in column i."""
    rng = np.random.default_rng(0)
    group = np.arange(3).repeat(GROUP_ROWS)
    frame = pd.DataFrame(rng.normal(size=(len(group), 5)) + 12 * np.eye(5)[group])
    frame.columns = ["alpha", "beta", "gamma", "delta", "<img src=x onerror=alert(1)>"]
    return frame.assign(kind=np.array(["one", "<b>two</b>", "three"])[group])


@pytest.fixture(scope="session")
def atlas(table):
    return somscape.Atlas(n_landmarks=48, n_clusters=3, n_references="auto").fit(table)


@pytest.fixture
def files(table, tmp_path):
    """The table as two samples. The first has all of group 0 and the second all of group 2."""
    (tmp_path / "data").mkdir()
    paths = [tmp_path / "data" / name for name in ("left.csv", "right.csv")]
    table[:1500].to_csv(paths[0], index=False)
    table[1500:].to_csv(paths[1], index=False)
    return paths


@pytest.fixture(scope="session")
def run_cli():
    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        assert not exit_info.value.code

    return run


@pytest.fixture
def results(files, atlas, run_cli, tmp_path):
    """A results directory of `files`, with a sample sheet."""
    sheet, directory = tmp_path / "samples.csv", tmp_path / "results"
    sheet.write_text("file,side\nleft.csv,L\nright.csv,R\n")
    atlas.save(tmp_path / "a.somscape")
    run_cli("apply", tmp_path / "a.somscape", *files, "--samples", sheet, "-o", directory)
    return directory


@pytest.fixture
def session(files, atlas):
    return start_session(files, atlas)


@pytest.fixture
def workspace(session):
    return session.workspace


@pytest.fixture
def send(session):
    return lambda command, /, **values: run_command(session, command, values)


@pytest.fixture(scope="session")
def name_cluster():
    def set_name(session, cluster, name):
        edit = session.workspace.edit
        ids = edit.ids[edit.state.clusters == cluster].tolist()
        run_command(session, "set_name", {"ids": ids, "name": name})

    return set_name


@pytest.fixture
def explorer(files, atlas):
    with somscape.explore(files, atlas, browser=False) as explorer:
        yield explorer


@pytest.fixture(scope="module")
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(60_000)
    pytest.importorskip("playwright.sync_api").expect.set_options(timeout=60_000)
    page.add_init_script(
        "window.frames_by_view = {};"
        "addEventListener('frame', ({ detail }) => (frames_by_view[detail.view] = detail));"
    )
    yield page
    page.close()


@pytest.fixture
def driver(page):
    """A driver that afterwards checks for page errors, and requests to other servers."""
    driver, errors, urls = PageDriver(page), [], []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: urls.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield driver
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    page.goto("about:blank")
    for explorer in driver.explorers:
        explorer.close()
    if driver.explorers:
        assert not errors
        allowed_prefixes = ("blob:", *(explorer.url for explorer in driver.explorers))
        assert all(url.startswith(allowed_prefixes) for url in urls)


class PageDriver:
    """Uses the explorer with real mouse and key events, in a view's data coordinates."""

    def __init__(self, page):
        self.page, self.explorers = page, []

    def open_explorer(self, *arguments, **options):
        self.explorers.append(somscape.explore(*arguments, browser=False, **options))
        self.page.goto(self.explorers[-1].url)
        self.wait_until_drawn()
        return self.explorers[-1]

    def wait_until_drawn(self):
        self.page.wait_for_selector(".progress[data-status=done]")

    def get_frame(self, view="map"):
        return self.page.evaluate(f"frames_by_view.{view}")

    def get_viewport(self, view="map"):
        return self.get_frame(view)["viewport"]

    def wait_for_frames(self, revision):
        self.page.wait_for_function(f"() => frames_by_view.map.revision >= {revision}")

    def to_screen(self, points, view="map"):
        box, viewport = (
            self.page.locator(f".{view} .overlay").bounding_box(),
            self.get_viewport(view),
        )
        center = [box["x"] + viewport["width"] / 2, box["y"] + viewport["height"] / 2]
        offsets = np.asarray(points, float) - [viewport["x"], viewport["y"]]
        return center + offsets * [viewport["x_scale"], -viewport["y_scale"]]

    def to_plot_positions(self, values):
        """Convert (x, y) in the input's units by the plot's linear tick labels."""
        positions = []
        for ticks, column in zip(
            self.get_frame("plot")["ticks"], np.transpose(values), strict=True
        ):
            labels = [float(tick["label"].replace("−", "-")) for tick in ticks]
            positions.append(
                np.polyval(np.polyfit(labels, [t["position"] for t in ticks], 1), column)
            )
        return np.transpose(positions)

    def drag(self, points, view="map", release=True):
        first, *others = self.to_screen(points, view)
        self.page.mouse.move(*first)
        self.page.mouse.down()
        for point in others:
            self.page.mouse.move(*point, steps=2)
        if release:
            self.page.mouse.up()
            self.wait_until_drawn()

    def draw_lasso(self, vertices, view="map"):
        self.page.get_by_role("toolbar", name="Tools").get_by_label("Lasso rows").click()
        self.drag(vertices, view)

    def enclose_points(self, xy):
        from scipy.spatial import ConvexHull

        hull = xy[ConvexHull(xy).vertices]
        outward = hull - xy.mean(axis=0)
        self.draw_lasso(hull + 0.3 * outward / np.linalg.norm(outward, axis=1, keepdims=True))

    def click(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).click()
        self.wait_until_drawn()

    def press(self, key):
        self.page.keyboard.press(key)
        self.wait_until_drawn()

    def enter_text(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)
        self.press("Enter")

    def choose(self, label, value):
        self.page.get_by_role("combobox", name=label).select_option(value)
        self.wait_until_drawn()

    def read_legend(self):
        """Return each entry's color, by its label."""
        script = (
            "list => list.map((e) => [e.children[1].textContent, e.firstChild.style.background])"
        )
        return dict(self.page.locator(".legend button").evaluate_all(script))
