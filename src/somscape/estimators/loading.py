"""Opening a saved model of any class_name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from somscape._base.errors import InputError
from somscape._base.serialization import File, format_file_label, read_archive

_MODEL_MODULES = {
    "Atlas": "somscape.estimators.atlas.estimator",
    "BatchCorrector": "somscape.estimators.batch_corrector",
    "DriftDetector": "somscape.estimators.drift",
    "KernelCentroid": "somscape.centroid.kernel_centroid",
    "NoveltyDetector": "somscape.estimators.novelty",
    "OnlineKMeans": "somscape.estimators.kmeans",
    "SOM": "somscape.estimators.som",
}


def load(file: File, *, kernel: Callable[[Any, Any], float] | None = None) -> Any:
    """Open anything that `save` wrote. No code in the file is run.

    Parameters
    ----------
    file : path or binary file object
    kernel : callable, optional
        The kernel of a centroid that was saved with a Python callable, which no file can hold.
    """
    class_name, state = read_archive(file)
    label = format_file_label(file)
    if class_name not in _MODEL_MODULES:
        raise InputError(
            f"{label} holds a {class_name!r}, which this version of somscape cannot open."
        )
    if kernel is not None and class_name != "KernelCentroid":
        raise InputError(f"{label} holds a {class_name}, which takes no kernel.")
    model_class = getattr(import_module(_MODEL_MODULES[class_name]), class_name)
    try:
        return model_class.from_state(state, **({} if kernel is None else {"kernel": kernel}))
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{label} is damaged: its {class_name} is incomplete ({error!r})."
        ) from error
