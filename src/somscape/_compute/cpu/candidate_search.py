"""Adaptive choice of the fastest candidate search. All variants return the same results."""

from functools import cached_property

import numpy as np

from somscape._compute.blas import single_threaded_blas
from somscape._compute.buffers import allocate_aligned, round_up
from somscape._compute.cpu import search
from somscape._compute.cpu.packed_landmarks import (
    AffineScaling,
    PackedLandmarks,
    Precision,
    pack_landmark_groups,
    pack_landmarks,
)
from somscape._compute.cpu.search import SearchResult
from somscape._compute.cpu.tiles import (
    PANEL,
    TILE,
    allocate_tile_buffers,
    make_tile_order,
    split_by_dtype,
)
from somscape._compute.simd.operations import HAS_PAIR_DOTS

_GROUP_SIZE = 16
_MIN_ROWS_PER_GROUP = 96  # With fewer, a tile spans many groups and none is pruned.
_MIN_ROWS_FOR_PRUNING = 32768  # With fewer, grouping takes more time than it saves.


class CandidateSearch:
    """Starts with int16 arithmetic and group pruning, and disables each if it is ineffective."""

    def __init__(self, landmarks: np.ndarray, exact: np.ndarray) -> None:
        self._landmarks, self._exact = landmarks, exact
        self._id_mask = (1 << (len(landmarks) - 1).bit_length()) - 1
        self._n_groups = min(len(landmarks) // _GROUP_SIZE, 128)
        self._use_pruning = self._n_groups >= 8
        self._use_int16 = HAS_PAIR_DOTS and len(landmarks) >= 32 and landmarks.shape[1] >= 6
        self._n_rows_searched = 0
        self._packed: dict[tuple[bool, bool], tuple[Precision, PackedLandmarks]] = {}

    @cached_property
    def scaling(self) -> AffineScaling:
        return AffineScaling.from_points(self._landmarks)

    def _get_packed_landmarks(
        self, block: np.ndarray, use_int16: bool, use_pruning: bool
    ) -> tuple[Precision, PackedLandmarks]:
        if (use_int16, use_pruning) not in self._packed:
            if use_int16:
                precision = Precision.for_int16(self.scaling, self._landmarks, block)
            else:
                precision = Precision.for_float32(self.scaling, block.shape[1])
            if use_pruning:
                with single_threaded_blas():  # Idle BLAS threads would busy-wait during the search.
                    packed = pack_landmark_groups(self._landmarks, precision, self._n_groups)
            else:
                packed = pack_landmarks(self._landmarks, precision)
            self._packed[use_int16, use_pruning] = precision, packed
        return self._packed[use_int16, use_pruning]

    def run(self, block: np.ndarray, k: int) -> tuple[SearchResult, int]:
        """Return the result of `select_candidates` and its number of unverified rows."""
        use_int16 = self._use_int16 and len(block) >= 4 * TILE
        self._n_rows_searched += len(block)
        use_pruning = (
            self._use_pruning
            and max(4 * len(block), self._n_rows_searched) >= _MIN_ROWS_FOR_PRUNING
            and len(block) >= self._n_groups * _MIN_ROWS_PER_GROUP
        )
        precision, packed = self._get_packed_landmarks(block, use_int16, use_pruning)
        inputs = *split_by_dtype(block), precision, packed, self._id_mask
        buffers = allocate_tile_buffers(self._exact.shape[1])
        order, n_groups = make_tile_order(len(block)), len(packed.radii)
        group_ids = np.zeros_like(order)
        if use_pruning:
            unsorted, order, counts = order, np.empty_like(order), np.zeros(n_groups, np.int32)
            search.sort_by_group(*inputs, *buffers, unsorted, group_ids, counts, order)

        # More columns loosen the bounds, and more landmarks narrow the gaps between distances.
        n_extra = min(2 + block.shape[1] // 48 + use_int16 * ((k > 1) + (self._id_mask > 255)), 24)
        workspace = search.SearchWorkspace(
            *buffers,
            allocate_aligned(round_up(n_groups, PANEL) * TILE, np.float32),
            allocate_aligned((k + n_extra) * TILE, np.int32, None),
            allocate_aligned(n_extra * TILE, np.float64, None),
        )
        ids = allocate_aligned(len(order) * k, np.int32, None)
        result = SearchResult(order, ids, allocate_aligned(len(ids) + 8, np.float64, None)[:-8], k)
        n_unverified, n_visited = search.select_candidates(
            *inputs, self._exact, group_ids, workspace, result
        )
        if use_pruning and k == 1 and n_visited * TILE > 0.7 * len(order) * len(self._landmarks):
            self._use_pruning = False
        if use_int16 and n_unverified > len(order) / 64:
            self._use_int16 = False
            if n_unverified > len(order) / 8:
                return self.run(block, k)
        return result, n_unverified
