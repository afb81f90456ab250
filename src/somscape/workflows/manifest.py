"""run.json: what a run was given and what it did, as a typed, versioned model."""

import json
import platform
import zlib
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from somscape._base.errors import InputError
from somscape._base.serialization import FORMAT_VERSION
from somscape._base.version import __version__

MANIFEST_NAME = "run.json"
_LIBRARIES = ("numpy", "numba", "scipy", "pyarrow", "matplotlib")
_CHECKSUM_BLOCKS, _CHECKSUM_BLOCK_BYTES = 64, 2**16


def is_output_name(name: str) -> bool:
    """Tell whether `name` is one that a run could have written, and so may remove."""
    *parents, leaf = PurePosixPath(name).parts or ("..",)
    return parents in ([], ["rows"]) and leaf != ".." and Path(leaf).name == leaf


def _check_output_name(name: str) -> str:
    if not is_output_name(name):
        raise ValueError(f"{name!r} is outside the results")
    return name


OutputName = Annotated[str, AfterValidator(_check_output_name)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class InputRecord(_Record):
    """One sample: its input file as it was, its row counts, and its copy in rows/."""

    sample: str
    path: str
    bytes: int
    modified: int
    rows: int = 0
    unplaced: int = 0
    excluded: dict[str, int] = {}  #: The unplaced rows by reason.
    imputed: int = 0  #: The assigned rows that have missing values.
    novel: int = 0
    output: str = ""
    output_checksum: str | None = None  #: Format version 1 has none.

    @classmethod
    def from_file(cls, sample: str, path: Path) -> InputRecord:
        status = path.stat()
        size, modified = status.st_size, int(status.st_mtime)
        return cls(sample=sample, path=str(path.absolute()), bytes=size, modified=modified)

    def is_input_unchanged(self) -> bool:
        if not Path(self.path).is_file():
            return False
        current = self.from_file(self.sample, Path(self.path))
        return (current.bytes, current.modified) == (self.bytes, self.modified)


class QualityRecord(_Record):
    """One sample's quality flags. `counts` has only those for which it could be checked."""

    sample: str
    rows: int
    flagged: int
    counts: dict[str, int]
    spans: list[tuple[int, int, str]]  #: The start, the stop and the cause of each time anomaly.
    clock_fault: str


class ComparisonRecord(_Record):
    question: dict[str, Any]
    p_value: float | None = None
    summary: list[str] = []
    notes: list[str] = []
    method: str = ""
    seconds: dict[str, float] = {}


class ColumnDrift(_Record):
    """One column's differences between batches, before and after their correction."""

    N_BINS: ClassVar[int] = 48

    title: str
    emd: tuple[float, ...]
    relative_emd: float  #: That before, in standard deviations.
    limits: tuple[float, float]
    densities: str  #: Bytes by stage, batch and bin, in base64.


class BatchRecord(_Record):
    """A batch correction. `requests` names its batches, controls and protected groups."""

    MAX_PLOTTED_BATCHES: ClassVar[int] = 20

    names: list[str]
    requests: list[str | None]
    sheet: dict[str, list[str]]
    emd: tuple[float, ...]
    mixing: tuple[float, ...]
    columns: list[ColumnDrift]


class RunManifest(_Record):
    """The content of run.json. docs/results.md describes each field."""

    format_version: int = 1
    command: str = "map"
    title: str = ""
    settings: dict[str, Any] = {}
    sample_sheet: dict[str, list[str]] = {}
    sample_sheet_path: str | None = None
    sample_sheet_checksum: str | None = None
    input_sheet: dict[str, list[str]] = {}  #: The columns that came from the inputs themselves.
    versions: dict[str, str]
    read_options: dict[str, Any] = {}
    rows: int = 0
    unplaced: int = 0
    columns: list[str] = []
    left_out: dict[str, str] = {}
    transforms: dict[str, str] = {}
    landmarks: int = 0
    clusters: int = 0
    notes: list[str] = []
    warnings: list[str] = []
    inputs: list[InputRecord] = []
    quality: list[QualityRecord] = []
    excludes_flagged_rows: bool = False  #: If not, `map` and `apply` only estimate `quality`.
    batches: BatchRecord | None = None
    comparison: ComparisonRecord | None = None
    comparisons: dict[str, ComparisonRecord] = {}  #: Those that have a name.
    seconds: dict[str, float] = {}
    outputs: list[OutputName]
    #: The checksum of each output that users may edit, after which it is theirs.
    editable_outputs: dict[OutputName, str] = {}

    @property
    def row_format(self) -> str | None:
        """The format of the files in rows/; None for each input's own."""
        return self.settings.get("format")

    @property
    def text_column(self) -> str | None:
        """The column whose keywords name the clusters."""
        return self.settings.get("text")

    @property
    def figure_formats(self) -> list[str]:
        """The formats in which figures are written besides PNG."""
        return self.settings.get("figures", [])

    def write(self, path: Path) -> None:
        self.format_version = FORMAT_VERSION
        absent = {name for name, value in self if value is None}
        text = json.dumps(
            self.model_dump(mode="json", exclude=absent), indent=1, ensure_ascii=False
        )
        path.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> RunManifest:
        try:
            manifest = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(
                f"{path} is corrupt or was not written by somscape: "
                f"{'.'.join(map(str, detail['loc'])) or 'the file'}: {detail['msg']}."
            ) from error
        if "somscape" not in manifest.versions:
            raise InputError(f"{path} was not written by somscape.")
        if manifest.format_version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {manifest.format_version}, from a newer somscape; "
                f"this one reads up to version {FORMAT_VERSION}. Upgrade somscape to open it."
            )
        return manifest


def get_versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"somscape": __version__, "python": platform.python_version(), **libraries}


def compute_checksum(path: Path) -> str:
    """Return the size and a CRC-32: of the whole file up to 4 MiB, else of evenly spaced blocks."""
    size, checksum = path.stat().st_size, 0
    stride = max(-(-size // _CHECKSUM_BLOCKS), _CHECKSUM_BLOCK_BYTES)
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_CHECKSUM_BLOCK_BYTES), checksum)
    return f"{size}:{checksum:08x}"
