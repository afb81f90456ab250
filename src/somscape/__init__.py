"""Map, cluster, flag and compare millions of rows through a few hundred landmarks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from somscape._base.version import __version__ as __version__

if TYPE_CHECKING:
    from somscape import kernels as kernels
    from somscape._base.errors import InputError as InputError
    from somscape.centroid.kernel_centroid import KernelCentroid as KernelCentroid
    from somscape.comparison.api import compare as compare
    from somscape.estimators.atlas.estimator import Atlas as Atlas
    from somscape.estimators.batch_corrector import BatchCorrector as BatchCorrector
    from somscape.estimators.drift import DriftDetector as DriftDetector
    from somscape.estimators.kmeans import OnlineKMeans as OnlineKMeans
    from somscape.estimators.loading import load as load
    from somscape.estimators.neighbors import NeighborsTransformer as NeighborsTransformer
    from somscape.estimators.neighbors import find_neighbors as find_neighbors
    from somscape.estimators.novelty import NoveltyDetector as NoveltyDetector
    from somscape.estimators.preprocessor import Preprocessor as Preprocessor
    from somscape.estimators.quality import check_quality as check_quality
    from somscape.estimators.som import SOM as SOM
    from somscape.explorer.launch import explore as explore
    from somscape.gating.reader import read_gates as read_gates
    from somscape.io.anndata import with_results as with_results
    from somscape.io.dataset import read as read
    from somscape.landmarks.index import nearest as nearest
    from somscape.landmarks.projection import project as project
    from somscape.landmarks.steps import kmeans_step as kmeans_step
    from somscape.landmarks.steps import som_step as som_step
    from somscape.workflows.plot import plot as plot

# Each name loads on first use, so that `somscape --help` pays for none of them.
_MODULES = {
    "Atlas": "estimators.atlas.estimator",
    "BatchCorrector": "estimators.batch_corrector",
    "DriftDetector": "estimators.drift",
    "InputError": "_base.errors",
    "KernelCentroid": "centroid.kernel_centroid",
    "NeighborsTransformer": "estimators.neighbors",
    "NoveltyDetector": "estimators.novelty",
    "OnlineKMeans": "estimators.kmeans",
    "Preprocessor": "estimators.preprocessor",
    "SOM": "estimators.som",
    "check_quality": "estimators.quality",
    "compare": "comparison.api",
    "explore": "explorer.launch",
    "find_neighbors": "estimators.neighbors",
    "kmeans_step": "landmarks.steps",
    "load": "estimators.loading",
    "nearest": "landmarks.index",
    "plot": "workflows.plot",
    "project": "landmarks.projection",
    "read": "io.dataset",
    "read_gates": "gating.reader",
    "som_step": "landmarks.steps",
    "with_results": "io.anndata",
}
__all__ = [*_MODULES, "kernels"]


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("somscape.kernels")
    if name not in _MODULES:
        raise AttributeError(f"module 'somscape' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"somscape.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
