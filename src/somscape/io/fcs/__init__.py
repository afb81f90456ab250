"""Flow Cytometry Standard files: versions 2.0 to 3.2 are read, and 3.1 is written."""

from pathlib import Path

from somscape.io.fcs.discovery import open_fcs
from somscape.io.fcs.reader import FcsReader
from somscape.io.protocols import ReadOptions

__all__ = ["open_fcs", "open_samples"]


def open_samples(path: Path, options: ReadOptions) -> list[FcsReader]:
    return open_fcs(path, options.raw, options.segment, options.compensation)
