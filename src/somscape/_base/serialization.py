"""The model file: a zip of `.npy` arrays and versioned JSON. Opening one runs no code."""

import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from somscape._base.atomic import write_atomically
from somscape._base.errors import InputError

FORMAT_VERSION = 2
_MANIFEST = "model.json"
_ARRAY = "$array"

File = str | os.PathLike[str] | IO[bytes]
#: JSON values and arrays, nested in dicts with text keys and in lists.
State = dict[str, Any]


def write_archive(file: File, class_name: str, state: Mapping[str, Any]) -> None:
    """Save `state`. Equal states give equal bytes, and a path is replaced whole or not at all."""
    members: dict[str, bytes] = {}

    def encode_value(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a model file cannot hold a {type(value).__name__}")
        name, buffer = f"arrays/{len(members)}.npy", io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        members[name] = buffer.getvalue()
        return {_ARRAY: name}

    manifest = {"format": "somscape", "version": FORMAT_VERSION, "kind": class_name, "state": state}
    members[_MANIFEST] = json.dumps(manifest, default=encode_value, indent=1).encode()
    if isinstance(file, str | os.PathLike):
        with write_atomically(file) as temporary_path, temporary_path.open("wb") as stream:
            _write_members(stream, members)
            stream.flush()
            os.fsync(stream.fileno())
    else:
        _write_members(file, members)


def _write_members(stream: IO[bytes], members: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # ZipInfo's fixed date, not today's.


def format_file_label(file: File) -> str:
    """Return what to call a path or a file object in a message."""
    if isinstance(file, str | os.PathLike):
        return os.fspath(file)
    return str(getattr(file, "name", "the model file"))


def read_archive(file: File) -> tuple[str, State]:
    """Return the class name and the state that `write_archive` saved."""
    label = format_file_label(file)
    try:
        with zipfile.ZipFile(file) as archive:
            text = archive.read(_MANIFEST)
            version = json.loads(text)["version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{label} has format version {version}, from a newer somscape; this one "
                    f"reads up to version {FORMAT_VERSION}. Upgrade somscape to open it."
                )

            def decode_object(value: dict[str, Any]) -> object:
                is_array = value.keys() == {_ARRAY}
                return _parse_array(archive.read(value[_ARRAY])) if is_array else value

            manifest = json.loads(text, object_hook=decode_object)
            return str(manifest["kind"]), dict(manifest["state"])
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{label}: {error.strerror}.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{label} is corrupt or is not a somscape model: {error}.") from error


def _parse_array(content: bytes) -> np.ndarray:
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize > len(content):
        raise ValueError("an array claims more values than it holds")
    return np.load(io.BytesIO(content), allow_pickle=False)
