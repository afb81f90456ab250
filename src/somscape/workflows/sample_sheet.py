"""The sample sheet: a row for each sample, with its condition, patient, batch and so on."""

import hashlib
import logging
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape.io.metadata_table import read_metadata_table
from somscape.workflows.manifest import MANIFEST_NAME, RunManifest

_KEY_COLUMNS = ("file", "filename", "file_name", "file name", "path", "sample", "sample_id", "name")
_GROUP_COLUMNS = ("condition", "group", "treatment")

logger = logging.getLogger("somscape")


def attach_sample_sheet(manifest: RunManifest, path: Path) -> None:
    """Record the sheet at `path`. Its columns replace those of the same name in the inputs."""
    samples, files = zip(*((r.sample, r.path) for r in manifest.inputs), strict=True)
    sheet = read_sample_sheet(path, samples, files)
    headers = {header.casefold() for header in sheet}
    inherited = {k: v for k, v in manifest.input_sheet.items() if k.casefold() not in headers}
    manifest.sample_sheet, manifest.sample_sheet_path = sheet | inherited, str(path.absolute())
    manifest.sample_sheet_checksum = _hash_file(path)


def refresh_sample_sheet(manifest: RunManifest, directory: Path) -> None:
    """Read the recorded sheet again, so that a correction since `map` takes effect."""
    if not (path := manifest.sample_sheet_path or _locate_version1_sheet(manifest, directory)):
        return
    if not Path(path).is_file():
        logger.info(f"{path} has moved, so the copy of it in {MANIFEST_NAME} is used.")
        return
    if _hash_file(Path(path)) == manifest.sample_sheet_checksum:  # Parsing would import Arrow.
        return
    previous = manifest.sample_sheet
    attach_sample_sheet(manifest, Path(path))
    current = manifest.sample_sheet
    if changed := [name for name in current | previous if current.get(name) != previous.get(name)]:
        logger.info(
            f"{path} has changed in {format_list(changed, 8)}. Its present content is used."
        )


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _locate_version1_sheet(manifest: RunManifest, directory: Path) -> Path | None:
    """Find the sheet from `map`'s arguments, if it was modified after the results were written.

    An older file may have been superseded by `compare --samples`, which version 1 did not record.
    """
    sheet, output = manifest.settings.get("samples"), manifest.settings.get("output")
    if manifest.format_version > 1 or not sheet or not output:
        return None
    directory = directory.resolve()
    # A relative path starts from the ancestor from which `output` leads to the results.
    roots = [p for p in (directory, *directory.parents) if (p / output).resolve() == directory]
    path = (roots[0] if roots and not Path(output).is_absolute() else Path()) / sheet
    written = (directory / MANIFEST_NAME).stat().st_mtime
    return path if path.is_file() and path.stat().st_mtime > written else None


def read_sample_sheet(
    path: Path, samples: Sequence[str], files: Sequence[str]
) -> dict[str, list[str]]:
    """Return the sheet's columns with one cell for each sample, empty where it has no row.

    Rows are matched by the column that names the most samples: by their name, or by the end of
    their file's path, with or without its suffix.
    """
    sheet = read_metadata_table(path, _KEY_COLUMNS)
    aliases = [_list_aliases(sample, file) for sample, file in zip(samples, files, strict=True)]
    candidates = sorted(sheet, key=lambda column: column not in _KEY_COLUMNS)
    matches = {column: _match_rows(sheet[column], aliases) for column in candidates}
    key = max(candidates, key=lambda column: sum(map(bool, matches[column])))
    if not any(matches[key]):
        raise InputError(
            f"{path} names none of the samples. It needs a column `file` with names such as "
            f"{Path(files[0]).name!r}; its column {sheet.headers[key]!r} has "
            f"{format_list(sheet[key], 3) or 'no cells'}."
        )
    row_to_sample: dict[int, int] = {}
    for i, rows in enumerate(matches[key]):
        if len({tuple(cells[row] for cells in sheet.values()) for row in rows}) > 1:
            raise InputError(f"{path} has {len(rows)} different lines for {samples[i]}. Keep one.")
        if rows and files[other := row_to_sample.setdefault(rows[0], i)] != files[i]:
            raise InputError(
                f"In {path}, {sheet[key][rows[0]]!r} could be {files[other]} or {files[i]}. Write "
                "the directory before the file's name."
            )
    if unmatched := [name for name, rows in zip(samples, matches[key], strict=True) if not rows]:
        logger.warning(f"{path} has no line for {format_list(unmatched, 8)}.")
    return {
        sheet.headers[column]: [cells[rows[0]] if rows else "" for rows in matches[key]]
        for column, cells in sheet.items()
    }


def _normalize_path(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./")


def _list_aliases(sample: str, file: str) -> list[str]:
    """Return the names by which a sheet may refer to a sample, the most specific first."""
    path = PurePosixPath(_normalize_path(file))
    suffixes = ["/".join(path.parts[start:]).replace("//", "/") for start in range(len(path.parts))]
    stems = [end.removesuffix(path.suffix) for end in suffixes]
    return [*suffixes[:-1], *stems[:-1], _normalize_path(sample), suffixes[-1], stems[-1]]


def _match_rows(cells: Sequence[str], aliases: Sequence[Sequence[str]]) -> list[list[int]]:
    """Return each sample's rows: exact matches, else those in any letter case or directory."""
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    by_file_name: dict[str, list[int]] = {}
    for row, cell in enumerate(map(_normalize_path, cells)):
        exact.setdefault(cell, []).append(row)
        folded.setdefault(cell.casefold(), []).append(row)
        by_file_name.setdefault(cell.rpartition("/")[2].casefold(), []).append(row)
    matched: list[list[int]] = [[] for _ in aliases]
    for rows, to_key in ((exact, str), (folded, str.casefold), (by_file_name, str.casefold)):
        assigned = {row for own in matched for row in own}
        for i, names in enumerate(aliases):
            found = ([n for n in rows.get(to_key(name), []) if n not in assigned] for name in names)
            matched[i] = matched[i] or next(filter(None, found), [])
    return matched


def guess_group_column(sheet: Mapping[str, list[str]]) -> str | None:
    """Return the column that figures color samples by, until a comparison names one."""
    for header in sorted(sheet, key=lambda header: header.casefold() not in _GROUP_COLUMNS):
        sizes = Counter(filter(None, sheet[header]))
        if 1 < len(sizes) <= 12 and max(sizes.values()) > 1:
            return header
    return None
