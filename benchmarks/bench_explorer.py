"""The explorer, measured inside headless Chromium, which shares the cores with Python."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator

from playwright.sync_api import Page, sync_playwright

import somscape
from benchmarks.harness import Result, make_mixture

_SIZES = {10_000: "10k", 1_000_000: "1M", 10_000_000: "10M"}
_TARGET_ROWS = 1_000_000
_REPEATS = 3

# Moves the pressed pointer in a circle at every animation frame. Returns the seconds per frame.
_MOVE_IN_CIRCLE = """async ([view, x, y, seconds]) => {
  const host = document.querySelector("#somscape");
  const overlay = host.shadowRoot.querySelector(`.${view} .overlay`);
  let frameCount = 0;
  const onFrame = ({ detail }) => (frameCount += detail.view === "map");
  host.addEventListener("frame", onFrame);
  const start = performance.now();
  while (performance.now() < start + 1000 * seconds) {
    const now = await new Promise(requestAnimationFrame);
    const [clientX, clientY] = [x + 80 * Math.sin(now / 200), y + 80 * Math.cos(now / 200)];
    overlay.dispatchEvent(new PointerEvent("pointermove", { clientX, clientY, pointerId: 1 }));
  }
  host.removeEventListener("frame", onFrame);
  return (performance.now() - start) / 1000 / frameCount;
}"""

# Sets `window.latency` to a promise of the seconds from the next release until all is drawn.
_MEASURE_LATENCY = """() => {
  const status = document.querySelector("#somscape").shadowRoot.querySelector(".progress");
  const { promise, resolve } = Promise.withResolvers();
  window.latency = promise;
  const onRelease = ({ timeStamp }) => new MutationObserver(() => {
    if (status.dataset.status === "done") resolve((performance.now() - timeStamp) / 1000);
  }).observe(status, { attributes: true });
  addEventListener("pointerup", onRelease, { once: true, capture: true });
}"""

# Sweeps the pointer over the map until the cursor shows a landmark under it.
_FIND_LANDMARK = """() => {
  const overlay = document.querySelector("#somscape").shadowRoot.querySelector(".map .overlay");
  for (let clientY = 250; clientY < 800; clientY += 4) {
    for (let clientX = 200; clientX < 850; clientX += 4) {
      overlay.dispatchEvent(new PointerEvent("pointermove", { clientX, clientY }));
      if (overlay.matches(".over-handle")) return [clientX, clientY];
    }
  }
}"""


def run(row_counts: tuple[int, ...] = tuple(_SIZES)) -> Iterator[Result]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for n_rows in row_counts:
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.set_default_timeout(120_000)
            yield from _measure_explorer(page, n_rows)
            page.close()


def _measure_explorer(page: Page, n_rows: int) -> Iterator[Result]:
    X, label = make_mixture(n_rows, 32), f"Explorer, {_SIZES[n_rows]} x 32"
    atlas = somscape.Atlas(compute_labels=False).fit(X)
    has_target = n_rows == _TARGET_ROWS

    def report_rate(task: str, seconds: float, is_drag: bool = False) -> Result:
        target, note = 1 / 30 if is_drag and has_target else None, f"{1 / seconds:.0f} frames/s"
        return Result(f"{label}: a frame of {task}", seconds, target=target, note=note)

    def report_latency(task: str, seconds: float) -> Result:
        return Result(f"{label}: {task}", seconds, target=1 if has_target else None)

    def report_drags(task: str, view: str, find_point: Callable[[], list[float]]) -> list[Result]:
        drags = [_drag(page, view, find_point(), 1.5) for _ in range(_REPEATS)]
        frame_seconds, latency = map(statistics.median, zip(*drags, strict=True))
        return [report_rate(task, frame_seconds, True), report_latency(f"after {task}", latency)]

    start = time.perf_counter()
    with somscape.explore(X, atlas, browser=False) as explorer:
        page.goto(explorer.url)
        _press(page)
        yield Result(f"{label}: from `explore` to all rows drawn", time.perf_counter() - start)
        yield report_rate("a pan", _drag(page, "map", [500, 450], 2)[0])

        _press(page, "f", "e")
        yield from report_drags("a landmark's drag", "map", lambda: page.evaluate(_FIND_LANDMARK))
        _press(page, "e", "l")
        yield report_latency("a lasso", _drag(page, "map", [500, 450], 1.3)[1])
        for name in ("Heat map", "Table", "Plot"):
            page.evaluate(_MEASURE_LATENCY)
            page.get_by_role("radio", name=name).click()
            yield report_latency(f"opening the {name.lower()}", page.evaluate("window.latency"))
        yield report_latency("a lasso in the plot", _drag(page, "plot", [850, 450], 1.3)[1])

        _press(page, "Escape")
        page.get_by_label("Polygon gate").click()
        for corner in ([760, 250], [1000, 300], [1020, 560], [860, 620], [740, 500], [760, 250]):
            page.mouse.click(*corner)
        _press(page)
        yield from report_drags("a gate's drag", "plot", lambda: [880, 430])

        page.get_by_role("radio", name="Map", exact=True).click()
        _press(page, "Escape", "e")
        page.keyboard.press(" ")
        yield report_rate("training and layout", page.evaluate(_MOVE_IN_CIRCLE, ["map", 0, 0, 3]))


def _press(page: Page, *keys: str) -> None:
    """Press `keys`, and wait until all rows are drawn."""
    for key in keys:
        page.keyboard.press(key)
    page.wait_for_selector("[data-status=done]")


def _drag(page: Page, view: str, point: list[float], seconds: float) -> tuple[float, float]:
    """Return the seconds per frame of a drag, and those until all rows are drawn after it."""
    page.mouse.move(*point)
    page.mouse.down()
    frame_seconds = page.evaluate(_MOVE_IN_CIRCLE, [view, *point, seconds])
    page.evaluate(_MEASURE_LATENCY)
    page.mouse.up()
    page.evaluate("() => new Promise(requestAnimationFrame)")
    is_done = page.locator("[data-status=done]").count()
    return frame_seconds, page.evaluate("Promise.race([latency, 0])" if is_done else "latency")
