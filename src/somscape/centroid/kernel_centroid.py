"""An online, sparse mean in a kernel's feature space (Engel, Mannor and Meir 2004)."""

import copy
import sys
from typing import Any, Self

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import File, State, write_archive
from somscape._base.validation import check_count, check_number
from somscape._compute.cpu import centroid_training as training
from somscape._compute.cpu.centroid_training import TrainingRule
from somscape._parallel.threads import resolve_thread_count
from somscape.centroid import encoding
from somscape.centroid.dictionary import Dictionary, Resources
from somscape.centroid.distance_function import DistanceFunction, FeatureVector, scale_squared_norm
from somscape.centroid.evaluators import Rows, count_rows, get_kernel_params, make_evaluator
from somscape.centroid.inputs import Scale, Scales, as_samples
from somscape.centroid.linear import LinearSum, is_linear
from somscape.kernels import RBF, Kernel

_DEFAULT_KERNEL = RBF()


class KernelCentroid(FeatureVector):
    """A weighted sum of samples in a kernel's feature space, kept on a few of those samples.

    A sample joins the dictionary only if the dictionary cannot express it; otherwise its
    projection is added. Centroids add, subtract and scale as vectors, exactly.

    With a built-in kernel, a 1-D input is one sample and gives a float, and a 2-D or sparse input
    is many, in order. With any other callable, each call takes one sample, which may be any object.
    A call that raises an error leaves the centroid as it was.

    Parameters
    ----------
    kernel : one of `somscape.kernels`, or a callable `k(a, b)`
    tolerance : float
        A sample joins if its squared distance from the dictionary's span exceeds this. A smaller
        value gives a more exact centroid, and a larger and slower one.
    max_dictionary_size : int
        At this size a new vector replaces another, and part of the centroid is lost.
    remove_oldest_first : bool
        Replace the oldest vector, not the one that the others express best.
    fixed_dictionary : table of vectors, or a sequence of objects for a callable kernel
        Project every sample on these, and keep no others. The three settings above then do nothing.
    memory_limit : int
        The bytes that the dictionary may take.
    n_jobs : int
        Threads for distances and inner products, and for training a fixed dictionary.
    """

    def __init__(
        self,
        kernel: Kernel = _DEFAULT_KERNEL,
        tolerance: float = 1e-3,
        max_dictionary_size: int = 1_000_000,
        remove_oldest_first: bool = False,
        fixed_dictionary: Rows = None,
        *,
        memory_limit: float = 2e9,
        n_jobs: int = -1,
    ) -> None:
        if not callable(kernel) or isinstance(kernel, type):
            raise InputError(f"kernel must be a kernel such as RBF(gamma=0.1); got {kernel!r}.")
        if not isinstance(remove_oldest_first, bool | np.bool_):
            raise InputError(f"remove_oldest_first must be a bool; got {remove_oldest_first!r}.")
        resolve_thread_count(n_jobs)
        self._kernel, self._is_numeric = kernel, get_kernel_params(kernel) is not None
        self._rule = TrainingRule(
            training.ADMIT_BY_TOLERANCE,
            check_number(tolerance, "tolerance", 0, above=True),
            min(check_count(max_dictionary_size, "max_dictionary_size", 2), sys.maxsize),
            bool(remove_oldest_first),
        )
        self._resources = Resources(0, n_jobs)
        self.memory_limit = memory_limit
        self._n_trained = 0
        self._store: Dictionary | LinearSum | None = None
        self._point: DistanceFunction | None = None
        if fixed_dictionary is not None:
            self._set_fixed_dictionary(fixed_dictionary)

    def _set_fixed_dictionary(self, vectors: Rows) -> None:
        rows, is_single = (
            as_samples(vectors, True, None) if self._is_numeric else (list(vectors), False)
        )
        size = count_rows(rows)
        if is_single or not size:
            raise InputError("fixed_dictionary must be a table with one or more vectors as rows.")
        self._store = Dictionary(self._kernel, rows)
        self._store.reserve(size, size, self._resources.memory_limit)
        rule = self._rule._replace(admission=training.ADMIT_ALL, max_size=size)
        self._store.train_rows(
            rows, Scales(0.0, 0.0, size), rule, training.NO_TEST, self._resources
        )
        self._rule = self._rule._replace(admission=training.ADMIT_NONE)

    @property
    def kernel(self) -> Kernel:
        return self._kernel

    @property
    def tolerance(self) -> float:
        return self._rule.tolerance

    @property
    def max_dictionary_size(self) -> int:
        return self._rule.max_size

    @property
    def remove_oldest_first(self) -> bool:
        return self._rule.remove_oldest

    @property
    def _is_fixed(self) -> bool:
        return self._rule.admission == training.ADMIT_NONE

    @property
    def fixed_dictionary(self) -> Rows | None:
        return self.dictionary if self._is_fixed else None

    @property
    def memory_limit(self) -> float:
        """The bytes that the dictionary may take; the one setting that can be changed."""
        return self._resources.memory_limit

    @memory_limit.setter
    def memory_limit(self, n_bytes: float) -> None:
        limit = int(check_number(n_bytes, "memory_limit", 0, above=True))
        self._resources = self._resources._replace(memory_limit=limit)

    @property
    def samples_trained(self) -> int:
        return self._n_trained

    @property
    def dictionary_size(self) -> int:
        return 0 if self._store is None else self._store.size

    @property
    def dictionary(self) -> Rows:
        """A copy of the vectors, oldest first: an array, a CSR array or a list, as first given."""
        return self.distance_function().dictionary

    @property
    def weights(self) -> np.ndarray:
        return self.distance_function().weights

    @property
    def squared_norm(self) -> float:
        return self.distance_function().squared_norm

    def train(self, x: Any, cscale: Scale = None, xscale: Scale = None) -> None:
        """Make the centroid `cscale * centroid + xscale * φ(x)`, for each sample in turn.

        The scales are finite numbers, or one for each row. Without them the n-th sample gets
        `1 - 1/n` and `1/n`, which keeps the plain mean.
        """
        self._train(x, cscale, xscale, training.NO_TEST)

    def test_and_train(self, x: Any, cscale: Scale = None, xscale: Scale = None) -> Any:
        """Train, and return each sample's distance just after it was learned."""
        return self._train(x, cscale, xscale, training.TEST_AFTER)

    def test_then_train(self, x: Any, cscale: Scale = None, xscale: Scale = None) -> Any:
        """Train, and return each sample's distance just before it was learned."""
        return self._train(x, cscale, xscale, training.TEST_BEFORE)

    def _train(self, x: Any, cscale: Scale, xscale: Scale, test_mode: int) -> Any:
        store = self._store
        rows, is_single = as_samples(x, self._is_numeric, store.width if store else None)
        n_rows = count_rows(rows)
        scales = Scales(cscale, xscale, n_rows, self._n_trained)
        if not n_rows:
            return np.empty(0)
        store = store or self._create_store(rows)
        distances = store.train_rows(rows, scales, self._rule, test_mode, self._resources)
        self._store, self._point, self._n_trained = store, None, self._n_trained + n_rows
        return float(distances[0]) if is_single and distances is not None else distances

    def _create_store(self, template: Rows) -> Dictionary | LinearSum:
        return (LinearSum if is_linear(self._kernel) else Dictionary)(self._kernel, template)

    def distance(self, x: Any) -> Any:
        """Return the distance to a sample, to each row of a table, or to another centroid."""
        return self.distance_function().distance(x)

    def inner_product(self, x: Any) -> Any:
        """Return the inner product with a sample, each row of a table, or another centroid."""
        return self.distance_function().inner_product(x)

    def distance_function(self) -> DistanceFunction:
        """Return the centroid as it is now: a callable that later training does not affect."""
        if self._point is None:
            n_jobs = self._resources.n_jobs
            if self._store is None:
                no_rows: Rows = np.empty((0, 0)) if self._is_numeric else []
                evaluator = make_evaluator(self._kernel, no_rows)
                return DistanceFunction(self._kernel, evaluator, no_rows, np.empty(0), 0.0, n_jobs)
            self._point = self._store.to_point(n_jobs)
        return self._point

    def scale_by(self, factor: float) -> None:
        """Multiply the centroid by a number. This counts as no sample."""
        factor = check_number(factor, "the factor")
        scale_squared_norm(self.squared_norm, factor)
        if self._store is not None:
            self._store.scale(factor)
        self._point = None

    def clear_dictionary(self) -> None:
        """Forget every sample, and their count. The settings and a fixed dictionary stay."""
        if self._is_fixed:
            self.scale_by(0)
        else:
            self._store = self._point = None
        self._n_trained = 0

    def swap(self, other: KernelCentroid) -> None:
        """Exchange everything with another centroid, settings included."""
        if not isinstance(other, KernelCentroid):
            raise InputError(f"other must be a KernelCentroid; got {type(other).__name__}.")
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        duplicate._store = self._store and self._store.copy(share_vectors=self._is_fixed)
        return duplicate

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Keep the same kernel object: a copy of a callable would not equal it."""
        return copy.copy(self)

    def _multiply(self, factor: float) -> Self:
        scaled = copy.copy(self)
        scaled.scale_by(factor)
        return scaled

    def _add(self, other: FeatureVector) -> Self:
        """Add exactly: the sum has our settings, but as large a dictionary as it needs."""
        point = self.distance_function()._check_compatible(other)
        result = copy.copy(self)
        result._point = None
        if isinstance(other, KernelCentroid):
            if self._store is None and other._is_fixed:
                return copy.copy(other)  # type: ignore[return-value]
            result._n_trained += other._n_trained
            if isinstance(result._store, Dictionary) and result._store.add_if_compatible(
                other._store
            ):
                return result
        if len(weights := point.weights):
            result._add_vectors(point.dictionary, weights)
        return result

    def _add_vectors(self, vectors: Rows, weights: np.ndarray) -> None:
        store = (
            self._store.copy(share_vectors=False) if self._store else self._create_store(vectors)
        )
        rule = self._rule._replace(
            admission=training.ADMIT_INDEPENDENT, max_size=store.size + len(weights)
        )
        scales = Scales(1.0, weights, len(weights))
        store.train_rows(vectors, scales, rule, training.NO_TEST, self._resources)
        if isinstance(store, Dictionary):
            store.reset_floor()
        size = max(self._rule.max_size, store.size)
        self._store = store
        self._rule = self._rule._replace(admission=training.ADMIT_BY_TOLERANCE, max_size=size)

    def to_state(self) -> State:
        state = {
            "kernel": encoding.encode_kernel(self._kernel),
            "tolerance": self.tolerance,
            "max_dictionary_size": self.max_dictionary_size,
            "remove_oldest_first": self.remove_oldest_first,
            "fixed": self._is_fixed,
            "memory_limit": self.memory_limit,
            "samples_trained": self._n_trained,
        }
        if self._store is not None:
            state["vectors"] = encoding.encode_vectors(self.dictionary)
            state["store"] = self._store.to_state()
        return state

    @classmethod
    def from_state(cls, state: State, kernel: Kernel | None = None) -> Self:
        kernel = encoding.decode_kernel(state["kernel"], kernel)
        names = "tolerance", "max_dictionary_size", "remove_oldest_first", "memory_limit"
        self = cls(kernel, **{name: state[name] for name in names})
        self._n_trained = check_count(state["samples_trained"], "samples_trained", 0)
        if state["fixed"]:
            self._rule = self._rule._replace(admission=training.ADMIT_NONE)
        if state["fixed"] or "store" in state:
            store_class = LinearSum if is_linear(kernel) and not state["fixed"] else Dictionary
            vectors = encoding.decode_vectors(state["vectors"], kernel)
            self._store = store_class.from_state(state["store"], kernel, vectors)
            if self._store.size > self.max_dictionary_size and not state["fixed"]:
                raise InputError(
                    "the centroid is corrupt: its dictionary exceeds max_dictionary_size."
                )
        return self

    def save(self, file: File) -> None:
        """Write to a path or a binary file object. `somscape.load` continues from there."""
        write_archive(file, "KernelCentroid", self.to_state())

    def __repr__(self) -> str:
        vectors = f"{self.dictionary_size} {'fixed ' * self._is_fixed}vectors"
        return f"<KernelCentroid of {self._n_trained} samples on {vectors}, with {self._kernel!r}>"
