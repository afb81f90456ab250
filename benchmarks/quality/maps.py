"""The default map beside UMAP's and openTSNE's, in figures and in pictures."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.quality.peers import MAPPERS, get_peer_map, load_or_compute
from benchmarks.quality.scores import MapJudge
from benchmarks.quality.sets import MAP_ROWS, MAPPED, load_set, select_available
from benchmarks.quality.tables import print_scores
from somscape import Atlas
from somscape.plotting.palettes import get_category_colors
from somscape.plotting.raster import ColorTable, Viewport, render_points

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "quality_maps.png"
PICTURED = ("bendall_marrow_basal", "hipc_tcell", "mammoth", "panel_32", "branches")
WHOLE_SETS = ("bodenmiller_lineage", "bendall_marrow_basal", "fashion_pca50")
METHODS = ("somscape", *MAPPERS)
_SIDE, _TITLE = 300, 22


@cache
def compute_positions(method: str, name: str) -> np.ndarray:
    if method in MAPPERS:
        return get_peer_map(method, name)
    data = load_set(name).subsample(MAP_ROWS)
    return Atlas(metric=data.metric).fit_transform(data.X)


def print_map_scores() -> None:
    scores = {}
    for name in select_available(MAPPED):
        data = load_set(name).subsample(MAP_ROWS)
        judge = MapJudge(data.euclidean, data.labels)
        scores[name] = {m: np.array(judge(compute_positions(m, name))) for m in METHODS}
    print_scores(scores, digits=3)


def print_whole_set_scores(peers: tuple[str, ...] = tuple(MAPPERS)) -> None:
    scores = {}
    for name in select_available(WHOLE_SETS):
        data = load_set(name).subsample(len(load_set(name).X))
        maps = {
            f"n_references={count!r}": Atlas(n_references=count).fit_transform(data.X)
            for count in (0, "auto", "all")
        }
        maps |= {
            p: load_or_compute(f"{p}-{name}-whole", partial(MAPPERS[p], data.X)) for p in peers
        }
        judge = MapJudge(data.X, data.labels)
        scores[name] = {method: np.array(judge(positions)) for method, positions in maps.items()}
    print_scores(scores, digits=3)


def draw_pictures() -> None:
    names, methods = select_available(PICTURED), METHODS
    sheet = Image.new("RGB", (_SIDE * len(methods), (_SIDE + _TITLE) * len(names)), "white")
    for row, name in enumerate(names):
        labels = load_set(name).subsample(MAP_ROWS).labels
        colors = ColorTable.from_categories(
            labels[labels >= 0], get_category_colors(labels.max() + 1)
        )
        for column, method in enumerate(methods):
            xy = compute_positions(method, name)[labels >= 0]
            dots = Image.fromarray(render_points(xy, colors, Viewport.from_points(xy, _SIDE)))
            left, top = column * _SIDE, row * (_SIDE + _TITLE)
            margins = (_SIDE - dots.width) // 2, _TITLE + (_SIDE - dots.height) // 2
            sheet.paste(dots, (left + margins[0], top + margins[1]))
            ImageDraw.Draw(sheet).text(
                (left + 8, top + 5), f"{method}: {name}", "black", font_size=14
            )
    sheet.quantize(96, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE}")
