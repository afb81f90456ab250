"""From paths, directories and patterns to files and the names of their samples."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from somscape._base.errors import InputError
from somscape._base.formatting import format_count, format_list
from somscape._data.columns import make_unique_names
from somscape.io.files import parse_partitions
from somscape.io.formats import FORMATS, SUFFIXES, get_suffix

_METADATA_STEM = re.compile(
    r"(?i)samples?([-_ ]?sheet)?|panel|meta[-_ ]?data|readme|license|sources"
)
_GENERATED_PARQUET_NAME = re.compile(r"(part[-.].*|data_\d+|[-_\d]+|[-_\da-f]{16,})\.parquet")


def find_files(patterns: Iterable[str | os.PathLike[str]]) -> tuple[list[Path], list[str]]:
    """Return each file once, in the order given, and notes on those that were skipped."""
    found: dict[Path, Path] = {}
    notes = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        files, skipped = ([path], []) if path.is_file() else _expand_pattern(path)
        if skipped:
            names = format_list([file.name for file in skipped], 5)
            notes.append(f"{path}: skipped {format_count(len(skipped), 'other file')}: {names}.")
        for file in files:
            if (resolved := file.resolve()) in found:
                notes.append(f"{file} is given twice, and is read once.")
            found.setdefault(resolved, file)
    if not found:
        raise InputError("No files were given.")
    return list(found.values()), notes


def _expand_pattern(path: Path) -> tuple[list[Path], list[Path]]:
    """Split the matches of a directory or a pattern into data files and other tables."""
    if path.is_dir():
        matches = list(_list_directory(path))
    elif path.exists():
        raise InputError(
            f"{path} is not a regular file. It is read more than once, so save it first."
        )
    elif re.search(r"[*?[]", str(path)):
        matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    else:
        raise InputError(f"{path}: no such file or directory.")
    files = sorted(
        match
        for match in matches
        if get_suffix(match) and not match.name.startswith((".", "~$")) and match.is_file()
    )
    if not files:
        suffixes = ", ".join(entry.suffixes[0] for entry in FORMATS.values())
        raise InputError(f"{path}: found no data file there ({suffixes}).")
    outputs = {directory: _list_outputs(directory) for directory in {f.parent for f in files}}
    inputs = [file for file in files if file.name not in outputs[file.parent]]
    if not inputs:
        raise InputError(f"{path}: found only the tables of an earlier run. Its rows are in rows/.")
    selected = (
        [file for file in inputs if SUFFIXES[get_suffix(file)] == "fcs"]
        or [file for file in inputs if not _METADATA_STEM.fullmatch(_get_stem(file))]
        or inputs
    )
    return selected, sorted(set(inputs).difference(selected))


def _list_outputs(directory: Path) -> Collection[str]:
    """Return the files that an earlier run wrote into `directory`."""
    try:
        return set(json.loads((directory / "run.json").read_bytes())["outputs"])
    except OSError, ValueError, LookupError, TypeError:
        return ()


def _list_directory(directory: Path) -> Iterator[Path]:
    """Yield the entries of a directory and of its Hive partitions."""
    for entry in directory.iterdir():
        is_partition = "=" in entry.name[1:] and entry.is_dir() and not entry.is_symlink()
        yield from _list_directory(entry) if is_partition else [entry]


def make_sample_names(files: Sequence[tuple[Path, str]]) -> list[str]:
    """Name samples by their file and label, with as many directories as distinguish them.

    The only file of a Hive partition is named by the partition's values.
    """
    paths = [path.absolute() for path, _ in files]
    file_counts, names = Counter(path.parent for path in paths), []
    for path, (_, label) in zip(paths, files, strict=True):
        is_generated = _GENERATED_PARQUET_NAME.fullmatch(path.name)
        values = list(filter(None, parse_partitions(path).values())) if is_generated else []
        stems = [] if values and file_counts[path.parent] == 1 else [_get_stem(path)]
        names.append("_".join(filter(None, [*values, *stems, label])))
    unused_parents = [list(path.parent.parts[1:]) for path in paths]
    while True:
        directories: dict[str, set[Path]] = {}
        for name, path in zip(names, paths, strict=True):
            directories.setdefault(name.casefold(), set()).add(path.parent)
        ambiguous = [
            index
            for index, name in enumerate(names)
            if len(directories[name.casefold()]) > 1 and unused_parents[index]
        ]
        if not ambiguous:
            break
        for index in ambiguous:
            names[index] = f"{unused_parents[index].pop()}_{names[index]}"
    counts = Counter(name.casefold() for name in names)
    return make_file_names(
        name + get_suffix(path).replace(".", "_") * (counts[name.casefold()] > 1)
        for name, path in zip(names, paths, strict=True)
    )


def make_file_names(names: Iterable[str]) -> list[str]:
    """Return names that can be those of files in one directory, on any operating system."""
    safe = [re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.', "_", name.strip()) for name in names]
    keys = make_unique_names(name.casefold() for name in safe)
    return [name + key[len(name.casefold()) :] for name, key in zip(safe, keys, strict=True)]


def _get_stem(path: Path) -> str:
    """Return the name without a known suffix; instruments number their files as data.001."""
    return path.name[: len(path.name) - len(get_suffix(path))]
