"""The classifier that gives each row a population and a confidence."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from somscape._base.errors import InputError
from somscape._base.serialization import State
from somscape._data.matrices import is_finite, make_row_slices
from somscape._data.results import UNASSIGNED
from somscape._parallel.threads import run_chunks

_CHUNK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class RowClassifier:
    """A perceptron on preprocessed rows, with a limit on the distance from each class's mean.

    Attributes
    ----------
    class_names : they may repeat, and include `UNASSIGNED`.
    hidden_weights, output_weights : input x output; the last row is the bias.
    means, precisions : class x column. A row is an outlier if the sum of its squared differences
        from its class's means, times the precisions, exceeds 1.
    description : how it was trained, for the notes of a run.
    """

    class_names: tuple[str, ...]
    hidden_weights: np.ndarray
    output_weights: np.ndarray
    means: np.ndarray
    precisions: np.ndarray
    description: str = ""
    outlier_name: str = UNASSIGNED

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The distinct names, which the codes of `predict` index."""
        return tuple(dict.fromkeys([*self.class_names, self.outlier_name]))

    @cached_property
    def _class_codes(self) -> np.ndarray:
        names = [*self.class_names, self.outlier_name]
        return np.array(list(map(self.names.index, names)), np.int32)

    @cached_property
    def _padded_layers(self) -> list[np.ndarray]:
        from somscape._compute.cpu.perceptron import BLOCK

        layers = self.hidden_weights, self.output_weights
        return [np.pad(weights, [(0, 0), (0, -weights.shape[1] % BLOCK)]) for weights in layers]

    def predict(self, matrix: np.ndarray, n_jobs: int | None = -1) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index in `names` and its confidence; -1 and NaN if it is not finite.

        The confidence is the probability of the row's class, and 0 for an unassigned row.
        """
        from somscape._compute.cpu.perceptron import classify_rows

        matrix, layers = np.ascontiguousarray(matrix, np.float32), self._padded_layers
        parameters = layers[0], layers[1], self.means, self.precisions
        classes = np.empty(len(matrix), np.int32)
        confidence, distances = (np.empty(len(matrix), np.float32) for _ in range(2))

        def classify_chunk(rows: slice) -> None:
            hidden, logits = (np.empty(weights.shape[1], np.float32) for weights in layers)
            outputs = classes[rows], confidence[rows], distances[rows]
            classify_rows(matrix[rows], *parameters, hidden, logits, *outputs)

        run_chunks(classify_chunk, make_row_slices(len(matrix), _CHUNK_ROWS), n_jobs)
        codes = self._class_codes[np.where((distances <= 1) & (confidence <= 1), classes, -1)]
        confidence[codes == self._class_codes[-1]] = 0
        if not is_finite(matrix):
            is_invalid = ~np.isfinite(matrix).all(axis=1)
            codes[is_invalid], confidence[is_invalid] = -1, np.nan
        return codes, confidence

    def rename(self, names: Mapping[str, str]) -> RowClassifier:
        """Replace the keys of `names` with their values. An empty name unassigns a population."""
        outlier_name = names.get(self.outlier_name, self.outlier_name) or UNASSIGNED
        class_names = tuple(names.get(name, name) or outlier_name for name in self.class_names)
        return replace(self, class_names=class_names, outlier_name=outlier_name)

    def to_state(self) -> State:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_state(cls, state: State, n_columns: int) -> RowClassifier:
        n_classes, n_hidden = len(state["class_names"]), state["hidden_weights"].shape[-1]
        shapes = {
            "hidden_weights": (n_columns + 1, n_hidden),
            "output_weights": (n_hidden + 1, n_classes),
            "means": (n_classes, n_columns),
            "precisions": (n_classes, n_columns),
        }
        if not n_classes or any(state[key].shape != shape for key, shape in shapes.items()):
            raise InputError("its classifier is corrupt.")
        state = state | {key: np.ascontiguousarray(state[key], np.float32) for key in shapes}
        state["class_names"] = tuple(map(str, state["class_names"]))
        return cls(**state)
