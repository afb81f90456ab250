"""Decompressing and decoding a text file."""

import io
import math
import shutil
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
import pyarrow as pa

from somscape._base.errors import InputError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
UTF8 = "utf_8"
_SAMPLE_BYTES = 2**20
#: What spreadsheets write. A wider choice mistakes these for their rare relatives.
_CANDIDATES = [
    "ascii",
    UTF8,
    "utf_16",
    "utf_16_le",
    "cp1252",
    "cp1250",
    "cp1251",
    "gb18030",
    "cp932",
]


def open_binary(path: Path) -> BinaryIO:
    return pa.input_stream(str(path), COMPRESSIONS.get(path.suffix.lower()))


def detect_encoding(sample: bytes) -> str:
    """Return the name of the codec for `sample`, which must end on a whole character."""
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_CANDIDATES, threshold=math.inf)
    # Text in another encoding is almost never valid UTF-8, however unusual it looks as such.
    match = min(matches, key=lambda match: match.encoding != UTF8, default=None)
    if match is None:
        raise InputError("its text encoding was not recognized. Name it with --encoding.")
    return UTF8 if match.encoding == "ascii" else match.encoding  # Later lines may not be ASCII.


def read_sample(path: Path) -> bytes:
    """Return the first lines of a file: whole characters in UTF-16 as in any other encoding."""
    with open_binary(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) < _SAMPLE_BYTES:
        return sample
    return sample[: (max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1) // 2 * 2 or None]


def copy_as_utf8(path: Path, encoding: str, copy: Path) -> None:
    """Decompress and transcode. Transcoded text gets the byte-order mark that Excel needs."""
    with open_binary(path) as source, copy.open("wb") as target:
        if encoding == UTF8:
            shutil.copyfileobj(source, target, 2**20)
            return
        with io.TextIOWrapper(target, "utf-8-sig", newline="") as text:
            shutil.copyfileobj(io.TextIOWrapper(source, encoding, newline=""), text, 2**20)
