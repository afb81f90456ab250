"""The registry of file formats. Their modules are imported on first use."""

import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from somscape._base.errors import InputError
from somscape._base.extras import require_extra
from somscape._base.validation import check_choice
from somscape._data.results import ResultSchema
from somscape.io.protocols import ReadOptions, RowWriter, SampleReader

_COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".zst")
_OLE_SIGNATURE, _ZIP_SIGNATURE = b"\xd0\xcf\x11\xe0", b"PK\3\4"


class FileFormat(NamedTuple):
    """One format.

    Attributes
    ----------
    opener : "module:function" under `somscape.io`, from a path and `ReadOptions` to readers.
    writer : "module:class" of its `RowWriter`; none for a format that is only read.
    signature : a pattern for the first bytes, which takes precedence over the suffix.
    writes_any_input : whether the writer takes a reader of any format, or only of its own.
    requirement : the extra that installs its library, and that library's module.
    """

    suffixes: tuple[str, ...]
    opener: str
    writer: str = ""
    signature: bytes | None = None
    writes_any_input: bool = True
    requirement: tuple[str, str] | None = None

    def resolve_function(self, name: str) -> Any:
        if self.requirement:
            require_extra(*self.requirement, f"{self.suffixes[0]} files")
        return resolve_name(f"somscape.io.{name}")


def _add_compressions(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + ending for suffix in suffixes for ending in _COMPRESSION_SUFFIXES)


_TEXT_FUNCTIONS = ("csv.reader:open_text", "csv.writer:CsvWriter")
FORMATS = {
    "csv": FileFormat(_add_compressions(".csv", ".txt"), *_TEXT_FUNCTIONS),
    "tsv": FileFormat(_add_compressions(".tsv", ".tab"), *_TEXT_FUNCTIONS),
    "parquet": FileFormat(
        (".parquet", ".pq"),
        "parquet.reader:open_parquet",
        "parquet.writer:ParquetWriter",
        rb"PAR1[\x00-\x1f]",
    ),
    "fcs": FileFormat(
        (".fcs", ".lmd"), "fcs:open_samples", "fcs.writer:FcsWriter", rb"FCS\d\.\d  "
    ),
    "h5ad": FileFormat(
        (".h5ad",),
        "h5ad.reader:open_h5ad",
        "h5ad.writer:H5adWriter",
        rb"\x89HDF",
        requirement=("anndata", "h5py"),
    ),
    "npy": FileFormat((".npy",), "npy:open_npy", "npy:NpyWriter", rb"\x93NUMPY", False),
    "xlsx": FileFormat((".xlsx",), "xlsx:open_xlsx", "xlsx:XlsxWriter", writes_any_input=False),
    "jsonl": FileFormat(
        _add_compressions(".jsonl", ".ndjson"), "csv.jsonl:open_jsonl", "", rb'\{\s*"', False
    ),
}
#: The formats in which any input can be written.
OUTPUT_FORMATS = tuple(name for name, entry in FORMATS.items() if entry.writes_any_input)
#: The format of each file name ending that a directory or a pattern matches.
SUFFIXES = {suffix: name for name, entry in FORMATS.items() for suffix in entry.suffixes}


def get_suffix(path: Path) -> str:
    """Return the entry of `SUFFIXES` that ends the file's name, or ""."""
    name = path.name.lower()
    return next(filter(name.endswith, SUFFIXES), "")


def detect_format(path: Path) -> str:
    """Return a key of `FORMATS`: by content, else by suffix, else "csv"."""
    try:
        with path.open("rb") as file:
            prefix = file.read(16)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    if not prefix:
        raise InputError(f"{path}: the file is empty.")
    for name, entry in FORMATS.items():
        if entry.signature and re.match(entry.signature, prefix):
            return name
    name = SUFFIXES.get(get_suffix(path), "csv")
    if path.name.lower().endswith((".fcs.gz", ".lmd.gz")):
        raise InputError(f"{path}: decompress it first, as FCS files are read in place.")
    if prefix.startswith(_OLE_SIGNATURE) or (prefix.startswith(_ZIP_SIGNATURE) and name != "xlsx"):
        raise InputError(
            f"{path}: it is an archive, or an old or locked workbook. Unpack it, or save it as "
            ".xlsx or CSV."
        )
    return name


def open_samples(path: Path, options: ReadOptions) -> Sequence[SampleReader]:
    name = detect_format(path)
    if name != "fcs" and not isinstance(options.compensation, bool):
        raise InputError(f"{path}: only FCS files can be compensated.")
    return FORMATS[name].resolve_function(FORMATS[name].opener)(path, options)


def create_row_writer(
    reader: SampleReader, schema: ResultSchema, format: str | None = None
) -> RowWriter[Any]:
    """Return the writer for one of `OUTPUT_FORMATS`, by default for the reader's own format."""
    name = reader.format if format is None else check_choice(format, "format", OUTPUT_FORMATS)
    return FORMATS[name].resolve_function(FORMATS[name].writer)(reader, schema, format)
