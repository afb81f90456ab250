"""Leave-one-set-out cross-validation of the constants of the merge rule."""

from itertools import product

import numpy as np

from benchmarks.quality.scores import compute_mean_f1
from benchmarks.quality.sets import CYTOMETRY, GENERAL, SIMULATED, load_set, select_available
from benchmarks.quality.tables import format_scores, print_table
from somscape import Atlas
from somscape.landmarks.graph import build_affinity_graph
from somscape.landmarks.hierarchy import DEFAULT_RULE, MergeRule, build_dendrogram
from somscape.landmarks.index import LandmarkIndex

RULES = [
    MergeRule(*sizes, variance, separation)
    for sizes, variance, separation in product(
        [(0.0, 0.7), (0.2, 0.5), (0.5, 0.3)], (0.0, 1.4), (0.0, 4.5)
    )
]


def _compute_scores(name: str, seed: int) -> np.ndarray:
    """Return each rule's F1 at the true number of populations, and at twice that."""
    data = load_set(name)
    atlas = Atlas(metric=data.metric, random_state=seed, compute_labels=False, layout="grid").fit(
        data.X
    )
    rows = atlas.preprocessor_.transform(data.euclidean)
    graph = build_affinity_graph(LandmarkIndex(atlas.landmarks_), rows)
    dendrograms = [build_dendrogram(atlas.landmarks_, graph, rows, rule) for rule in RULES]
    counts, landmark = (data.n_populations, 2 * data.n_populations), graph.nearest[:, 0]
    return np.array(
        [[compute_mean_f1(data.labels, t.cut(n)[landmark]) for n in counts] for t in dendrograms]
    )


def print_cross_validation() -> None:
    groups = dict(gated=CYTOMETRY, other=GENERAL, simulated=SIMULATED)
    names = select_available(sum(groups.values(), ()))
    scores = np.array(
        [np.mean([_compute_scores(n, seed) for seed in range(3)], axis=0) for n in names]
    )
    objective = scores.mean(axis=2)
    chosen = (objective.sum(axis=0) - objective).argmax(axis=1)
    held_out, default = scores[np.arange(len(names)), chosen], scores[:, RULES.index(DEFAULT_RULE)]
    rows = [
        [
            group,
            *(
                format_scores(s[np.isin(names, members)].mean(axis=0), 3)
                for s in (held_out, default)
            ),
        ]
        for group, members in groups.items()
        if select_available(members)
    ]
    print_table(["Sets", "Rule chosen without the set", "The default"], rows)
    print(*(f"{n} x {RULES[i]}" for i, n in enumerate(np.bincount(chosen)) if n), sep="\n")
