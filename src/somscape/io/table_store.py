"""A temporary file of Arrow tables, any one of which can be read without the others."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa


def write_tables(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write an IPC stream for each table, and then their offsets in reverse order."""
    offsets = [0]
    with pa.OSFile(str(path), "wb") as file:
        for table in tables:
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(table)
            offsets.append(file.tell())
        file.write(np.array(offsets[::-1], np.int64))


def map_table(path: Path, index: int) -> pa.Table:
    """Memory-map one table. Its pages count as resident memory only while it exists."""
    with pa.memory_map(str(path)) as file:
        stop, start = np.frombuffer(file.read_at(16, file.size() - 8 * (index + 2)), np.int64)
        file.seek(int(start))
        return pa.ipc.open_stream(file.read_buffer(int(stop - start))).read_all()
