"""JSON Lines, read through a CSV copy and so by the rules for text tables."""

import csv
import io
from functools import partial
from pathlib import Path

from somscape._base.errors import InputError
from somscape.io.csv.encoding import open_binary
from somscape.io.csv.reader import CsvReader, scan_table
from somscape.io.csv.stream import parse_json_record
from somscape.io.files import InputFile, TemporaryCopy
from somscape.io.protocols import ReadOptions


def open_jsonl(path: Path, options: ReadOptions) -> list[CsvReader]:
    file, encoding = (
        InputFile.from_path(path),
        options.encoding or "utf-8-sig",
    )  # As RFC 8259 has it.
    copy = TemporaryCopy(file, partial(_copy_as_csv, file.path, encoding))
    with file.guard_read():
        return [scan_table(file, copy, ",", has_header_line=True)]


def _copy_as_csv(path: Path, encoding: str, copy: Path) -> None:
    keys: dict[str, str] = {}
    while not _write_rows(path, copy, encoding, keys):
        pass


def _write_rows(path: Path, copy: Path, encoding: str, keys: dict[str, str]) -> bool:
    """Write the records, adding their keys to `keys`. Return whether the header had them all."""
    n_header_keys = 0
    with (
        io.TextIOWrapper(open_binary(path), encoding) as source,
        copy.open("w", encoding="utf-8", errors="replace", newline="") as target,
    ):
        writer = csv.writer(target)
        for number, line in enumerate(source, 1):
            try:
                record = parse_json_record(line) if line.strip() else {}
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
            if not record.keys() <= keys.keys():
                keys |= dict.fromkeys(record, "")
            if keys and not n_header_keys:
                n_header_keys = len(keys)
                writer.writerow(keys)
            if record:
                writer.writerow((keys | record).values())
    return n_header_keys == len(keys)
