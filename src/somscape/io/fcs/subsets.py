"""Copying subsets of an FCS file's events to files of their own."""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import batched, pairwise
from pathlib import Path

import numpy as np

from somscape.io.fcs.container import FcsContainer
from somscape.io.fcs.reader import FcsReader

_MAX_OPEN_FILES = 128


def write_subsets(reader: FcsReader, groups: np.ndarray, paths: Mapping[int, Path]) -> None:
    """Write the events of each group in `paths`, with the values and keywords of `reader`.

    Requires: `reader` opened an output of `FcsWriter`; `groups` has an entry for each event.
    """
    channel_count = len(reader.schema)
    dtype = np.dtype(f"<f{reader.layout.event_size // channel_count}")
    for block in batched(paths.items(), _MAX_OPEN_FILES, strict=False):
        with ExitStack() as stack:
            outputs = []
            for group, path in block:
                keywords = reader.keywords | {"$FIL": path.name, "$ORIGINALITY": "DataModified"}
                count = int(np.count_nonzero(groups == group))
                container = FcsContainer(keywords, dtype, count, channel_count, channel_count)
                outputs.append((group, container, stack.enter_context(container.open(path))))
            for start, stop in pairwise(reader.get_chunk_offsets()):
                events = np.empty((stop - start, channel_count), dtype)
                reader.copy_events(start, stop, range(channel_count), events)
                for group, container, append_events in outputs:
                    append_events(container.encode_events(events[groups[start:stop] == group]))
