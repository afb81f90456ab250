"""Calibration and power of `compare`, on a real study of 8 donors with and without stimulation.

One atlas of 20 clusters summarizes a few hundred samples: the real files, and draws of their rows.
Each run takes some of those summaries as a study, and assigns groups at random.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd

import somscape
from benchmarks.harness import get_data_directory
from benchmarks.quality.tables import print_table
from somscape.comparison.design import Design, DesignVariables
from somscape.comparison.quantiles import GroupedQuantileSketch, OffsetSums, split_groups
from somscape.comparison.result import Comparison
from somscape.comparison.variables import Variable

RUN_COUNT = 200
LARGE_ROWS, SMALL_ROWS = 3000, 300
#: The indices of a run's samples, and the arguments of `compare` that describe them.
type Run = tuple[Sequence[int], dict[str, Sequence[object]]]


class SamplePool:
    """Summaries of the real samples and of random draws, from which studies are assembled."""

    def __init__(self, rng: np.random.Generator) -> None:
        directory = get_data_directory() / "study" / "bodenmiller_bcrxl"
        sheet = pd.read_csv(directory / "samples.csv").sort_values(["patient", "condition"])
        dataset = somscape.read([directory / name for name in sheet["file"]])
        preprocessor = somscape.Preprocessor(panel=pd.read_csv(directory / "panel.csv"))
        atlas = somscape.Atlas(n_clusters=20, preprocessor=preprocessor).fit(dataset)
        columns = somscape.compare(dataset, atlas).study.columns
        real = [
            np.vstack([c.read_matrix(columns.names) for c in dataset.get_chunks() if c.sample == i])
            for i in range(len(sheet))
        ]
        samples: list[np.ndarray] = []

        def add_samples(new: list[np.ndarray]) -> np.ndarray:
            samples.extend(new)
            return np.arange(len(samples) - len(new), len(samples))

        def add_draws(rows: np.ndarray, row_count: int, count: int) -> np.ndarray:
            return add_samples([rng.choice(rows, row_count) for _ in range(count)])

        #: Donor x condition; condition 0 is stimulated.
        self.real = add_samples(real).reshape(8, 2)
        self.visits = np.array([add_draws(rows, 2000, 4) for rows in real]).reshape(8, 2, -1)
        self.short = np.array([add_draws(rows, SMALL_ROWS, 4) for rows in real]).reshape(8, 2, -1)
        self.large = add_draws(np.vstack(real), LARGE_ROWS, 100)
        self.small = add_draws(np.vstack(real), SMALL_ROWS, 100)

        fitted = columns.names[: columns.n_fitted]
        frames = [pd.DataFrame(rows, columns=columns.names) for rows in samples]
        self.study = study = somscape.compare(dict(enumerate(frames)), atlas).study
        tested = [study.columns.names.index(columns.names[j]) for j in columns.tested]
        self.study = replace(study, columns=study.columns._replace(tested=tested))
        self.offsets = []
        for frame in frames:  # A run must estimate sampling variances from its own samples only.
            sketch = GroupedQuantileSketch(20, len(study.columns.names), directory, 1)
            values = np.arcsinh(frame[study.columns.names].to_numpy() / 5)
            sketch.add(split_groups(values, atlas.predict(frame[fitted]), 20))
            self.offsets.append(sketch.summarize(study.populations.clusters)[1])
        is_b_cell = study.cluster_medians[:, columns.titles.index("CD20")] > 2.5
        self.b_cluster = int(np.flatnonzero(is_b_cell)[0])
        self.response = 1 + [columns.titles[j] for j in columns.tested].index("pS6")

    def compare(self, indices: Sequence[int], options: dict[str, Sequence[object]]) -> Comparison:
        full, pairs, names = self.study, np.ix_(indices, indices), list(map(str, indices))
        study = replace(
            full,
            samples=names,
            cluster_counts=full.cluster_counts[indices],
            medians=full.medians[indices],
            distances=full.distances[pairs],
            noise=full.noise[pairs],
            centroids=[full.centroids[i] for i in indices],
            measured_offsets=reduce(
                OffsetSums.merge, (self.offsets[i] for i in indices)
            ).compute_means(),
        )
        variables = {key: Variable.from_values(v, names, key) for key, v in options.items()}
        covariates = [variables.pop("covariate")] if "covariate" in variables else []
        is_usable = np.ones(len(names), bool)
        design = Design(names, is_usable, DesignVariables(**variables, covariates=covariates))
        return Comparison(study, design)


def make_null_designs(pool: SamplePool, rng: np.random.Generator) -> dict[str, Callable[[], Run]]:
    def draw(indices: np.ndarray, count: int) -> np.ndarray:
        return rng.permutation(indices)[:count]

    def make_groups(first: np.ndarray, second: np.ndarray) -> Run:
        return np.r_[first, second], {"groups": [0] * len(first) + [1] * len(second)}

    def draw_donors(count: int) -> np.ndarray:
        return draw(pool.real[:, rng.integers(2)], count)

    def make_unequal_donors() -> Run:
        donors, condition = rng.permutation(8), rng.integers(2)
        small = pool.short[donors[5:], condition, rng.integers(4, size=3)]
        return make_groups(pool.real[donors[:5], condition], small)

    def make_repeated() -> Run:
        visits = rng.permuted(draw(pool.visits[:, rng.integers(2)], 8), axis=1)[:, :3]
        subjects = np.arange(24) // 3
        return visits.ravel(), {"groups": subjects // 4, "subjects": subjects}

    def make_covariate() -> Run:
        conditions = [0, 0, 0, 1, 0, 1, 1, 1]
        samples = pool.real[rng.permutation(8), conditions]
        return samples, {"groups": np.arange(8) // 4, "covariate": conditions}

    def make_pairs() -> Run:
        visits = rng.permuted(draw(pool.visits[:, rng.integers(2)], 4), axis=1)[:, :2]
        return visits.ravel(), {"groups": [0, 1] * 4, "pairs": np.arange(8) // 2}

    return {
        "One pool, 8 against 8 of 3,000 rows": lambda: make_groups(
            *draw(pool.large, 16).reshape(2, -1)
        ),
        "One pool, 13 of 3,000 against 3 of 300": lambda: make_groups(
            draw(pool.large, 13), draw(pool.small, 3)
        ),
        "One pool, 8 of 3,000 against 8 of 300": lambda: make_groups(
            draw(pool.large, 8), draw(pool.small, 8)
        ),
        "Real donors, 4 against 4": lambda: make_groups(*draw_donors(8).reshape(2, -1)),
        "Real donors, 3 against 3": lambda: make_groups(*draw_donors(6).reshape(2, -1)),
        "Real donors, 5 whole against 3 of 300 rows": make_unequal_donors,
        "4 against 4 donors, 3 draws each": make_repeated,
        "4 against 4 donors, stimulation as a covariate": make_covariate,
        "4 pairs of draws": make_pairs,
        "A trend over 8 donors": lambda: (draw_donors(8), {"trend": np.arange(8)}),
    }


def print_calibration(pool: SamplePool, rng: np.random.Generator, run_count: int) -> None:
    def measure_rates(make_run: Callable[[], Run]) -> list[str]:
        rates = []
        for _ in range(run_count):
            result = pool.compare(*make_run())
            effects, row = result.effects, [result.p_value <= 0.05]
            for in_family in (effects.measure == 0, effects.measure > 0):
                p, q = (
                    values[in_family & np.isfinite(effects.p)] for values in (effects.p, effects.q)
                )
                row += [np.mean(p < 0.05), np.any(q <= 0.05)]
            rates.append(row)
        return [f"{rate:.1%}" for rate in np.mean(rates, axis=0)]

    print_table(
        ["Null", "Overall p", "Abundance p", "Abundance hit", "Median p", "Median hit"],
        ([name, *measure_rates(make)] for name, make in make_null_designs(pool, rng).items()),
    )


def print_power(pool: SamplePool, rng: np.random.Generator, run_count: int) -> None:
    def is_found(indices: np.ndarray, **options: Sequence[object]) -> bool:
        effects = pool.compare(indices, options).effects
        is_response = (effects.population == pool.b_cluster) & (effects.measure == pool.response)
        return bool(np.any(effects.q[is_response] <= 0.05))

    three, four = [0, 0, 0, 1, 1, 1], np.arange(8)
    designs = {
        "3 against 3 other donors": lambda donors: is_found(
            pool.real[donors[:6], three], groups=three
        ),
        "4 pairs": lambda donors: is_found(
            pool.real[donors[:4]].ravel(), groups=four % 2, pairs=four // 2
        ),
    }
    print_table(
        ["The pS6 response of B cells", "Found"],
        (
            [name, f"{np.mean([test(rng.permutation(8)) for _ in range(run_count)]):.1%}"]
            for name, test in designs.items()
        ),
    )


def print_group_tests() -> None:
    rng = np.random.default_rng(0)
    pool = SamplePool(rng)
    print_calibration(pool, rng, RUN_COUNT)
    print_power(pool, rng, RUN_COUNT)
