"""What each dictionary mode keeps of the centroid: `python -m benchmarks.quality_centroid`."""

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.harness import make_mixture
from somscape import KernelCentroid, OnlineKMeans
from somscape.centroid.features import estimate_gamma
from somscape.kernels import RBF

N_VECTORS, FORGETTING = 64, 0.01


def main():
    X, queries = np.split(make_mixture(200_200, 8).astype(np.float64), [200_000])
    kernel = RBF(estimate_gamma(X))
    values = np.exp(-kernel.gamma * cdist(queries, X, "sqeuclidean"))
    modes = {
        "Tolerance only": {},
        "Most dependent dropped": {"max_dictionary_size": N_VECTORS},
        "Oldest dropped": {"max_dictionary_size": N_VECTORS, "remove_oldest_first": True},
        "Fixed": {"fixed_dictionary": OnlineKMeans(N_VECTORS).fit(X).cluster_centers_},
    }
    decay_weights = FORGETTING * (1 - FORGETTING) ** np.arange(len(X))[::-1]
    cases = [((), values.mean(axis=1)), ((1 - FORGETTING, FORGETTING), values @ decay_weights)]
    print("| Mode | Vectors | Error, plain mean | Error, forgetting |\n|---|---|---|---|")
    for name, settings in modes.items():
        errors = []
        for scales, exact in cases:
            centroid = KernelCentroid(kernel, **settings)
            centroid.train(X, *scales)
            errors.append(f"{np.mean(np.abs(centroid.inner_product(queries) / exact - 1)):.3%}")
        print(f"| {name} | {centroid.dictionary_size} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
