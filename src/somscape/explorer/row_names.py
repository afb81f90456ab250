"""The populations that rows have by themselves, whatever their cluster's name."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from somscape.estimators.atlas.classifier import RowClassifier
from somscape.estimators.atlas.regions import Region, find_region_rows
from somscape.estimators.atlas.state import AtlasState
from somscape.explorer.feature_cache import FeatureCache


class RowNames(NamedTuple):
    """Each row's index in a state's `populations`, or -1; None if the state has no such names."""

    by_region: np.ndarray | None
    by_classifier: np.ndarray | None


class RowNameCache:
    """Keeps a bit for each row and region, for as long as any state has that region.

    It also keeps the classes that the last classifier gave.
    """

    def __init__(self) -> None:
        self._bits: WeakKeyDictionary[Region, np.ndarray] = WeakKeyDictionary()
        self._classes: tuple[RowClassifier, np.ndarray] | None = None

    def add_region(self, region: Region, mask: np.ndarray) -> None:
        self._bits[region] = np.packbits(mask)

    def get_codes(self, state: AtlasState, features: FeatureCache) -> RowNames:
        return RowNames(self._get_region_codes(state, features), self._get_classes(state, features))

    def _get_classes(self, state: AtlasState, features: FeatureCache) -> np.ndarray | None:
        if (classifier := state.classifier) is None:
            return None
        if self._classes is None or self._classes[0] is not classifier:
            self._classes = classifier, features.map_all(lambda rows: classifier.predict(rows)[0])
        indices = np.array([*map(state.populations.index, classifier.names), -1], np.int32)
        return indices[self._classes[1]]

    def _get_region_codes(self, state: AtlasState, features: FeatureCache) -> np.ndarray | None:
        if not state.regions:
            return None
        if missing := [named for named in state.regions if named.region not in self._bits]:
            masks = features.map_all(lambda rows: np.column_stack(find_region_rows(missing, rows)))
            for (_, region), mask in zip(missing, masks.T, strict=True):
                self.add_region(region, mask)
        codes = np.full(features.data.row_count, -1, np.int32)
        for name, region in state.regions:
            mask = np.unpackbits(self._bits[region], count=len(codes)).view(bool)
            codes[mask] = state.populations.index(name)
        return codes
