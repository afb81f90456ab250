"""Cytometer channels: their names, which are redundant, and which are transformed already."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from somscape._base.formatting import normalize_name

_MASS_SUFFIX = re.compile(r"(?<!\d)(\d{2,3})\)?D[di]\)?$")
#: As in "141Pr_CD7".
ISOTOPE_PREFIX = re.compile(r"^(\d{2,3})[A-Z][a-z]?_")
_COMPENSATED = re.compile(r"^(fj)?comp[-_ .]|[-_ .]comp$|^<(?=.+>$)", re.IGNORECASE)
_PULSE_SUFFIX = re.compile(
    r"(?:[-_ .]((?:lin|log)?[ahwt]|[ah](?:lin|log)|lin|log|area|height|width|int|peak|tof)"
    r"|(?:(?<=\d{3}[-/]\d\d)|(?<=\dLP)|(?<=FL\d))([ahw]))$",
    re.IGNORECASE,
)
#: Mass channels are judged by their label alone, as any isotope may carry an antibody.
_MASS_LABELS = {
    "barcode": r"(bc|barcode)_?\d*",
    "DNA": r"(dna|iridium|intercalator)_?\d?",
    "viability": r"(cisplatin|cis_?pt|viability|live_?dead|dead|l_?d)_?\d?",
    "beads": r"(eq_?\d?_?)?beads?_?\d?|eq_?\d?",
    "no label": r"(bckg|background|blank|empty|environ|na|none)?_?\d?",
}
_SPECTRAL_DETECTOR = re.compile(r"(uv|v|b|yg|r)\d\d?( \(\d{3}\))?|(\d{3}nm |\d{3})?ch\d\d?")
_MIN_SPECTRAL_DETECTORS = 20
#: The bounds of asinh, log and logicle values, including the outliers of compensation.
_MIN_TRANSFORMED, _MAX_TRANSFORMED, _MAX_TRANSFORMED_OUTLIER = -12, 12, 20
#: FlowJo and flowWorkspace scale their axes to 256, 1,024 or 4,096.
_MAX_AXIS_VALUE = 4500


class Channel(NamedTuple):
    """The metadata of a channel."""

    name: str
    marker: str | None = None
    is_log_amplified: bool = False
    type: str = ""  #: $PnTYPE.
    left_out: str | None = None


def is_compensated(name: str) -> bool:
    """Return whether analysis software has marked a channel's name as compensated."""
    return bool(_COMPENSATED.search(name))


def parse_mass(name: str) -> str | None:
    """Return the "145" of "Nd145Di", "CD4(Nd145)Dd" or "145Nd_CD4"."""
    match = ("D" in name and _MASS_SUFFIX.search(name)) or ISOTOPE_PREFIX.match(name)
    return match and match[1]


def strip_isotope(label: str, name: str) -> str:
    """Return `label` without the isotope of the channel `name`."""
    if mass := parse_mass(name):
        isotope = rf"(?:(?:[A-Z][a-z]?|BCKG){mass}|{mass}(?:[A-Z][a-z]?|BCKG))(?:\)?D[di])?"
        label = re.sub(rf"(?<![A-Za-z\d]){isotope}(?![A-Za-z\d])", "", label)
    return ISOTOPE_PREFIX.sub("", label)


@lru_cache(1024)
def split_detector(name: str) -> tuple[str, str]:
    """Split "FL1 INT LOG" or "Comp-FL1-A" into the detector and the pulse feature, in lowercase."""
    detector, feature = _COMPENSATED.sub("", name).removesuffix(">"), ""
    while match := _PULSE_SUFFIX.search(detector):
        detector, feature = detector[: match.start()], f"{match[1] or match[2]} {feature}"
    return detector.casefold(), feature.strip().casefold()


def select_mass_channels(channels: Sequence[Channel]) -> list[str | None]:
    """Return why each channel is excluded, or None."""
    reasons: list[str | None] = []
    for channel in channels:
        label = strip_isotope(channel.marker or channel.name, channel.name)
        label = re.sub(r"[\W_]+", "_", label).strip("_").lower()
        reasons.append(next((r for r, p in _MASS_LABELS.items() if re.fullmatch(p, label)), None))
    return reasons if None in reasons else [None if r == "no label" else r for r in reasons]


def select_flow_channels(channels: Sequence[Channel]) -> list[str | None]:
    """Keep one channel of each detector, and unmixed channels instead of raw ones."""

    def get_priority(channel: Channel) -> tuple[bool, ...]:
        feature = split_detector(channel.name)[1]
        is_area = bool(re.search(r"\b((lin|log)?a(lin|log)?|area|int)\b", feature))
        is_log = channel.is_log_amplified or "log" in feature
        has_marker = channel.marker not in (None, channel.name)
        return is_compensated(channel.name), has_marker, is_log, not feature, is_area

    by_detector = defaultdict(list)
    for channel in channels:
        by_detector[split_detector(channel.name)[0]].append(channel)
    preferred = {max(group, key=get_priority) for group in by_detector.values()}
    types = [normalize_name(channel.type) for channel in channels]
    raw = {c.name for c, type_ in zip(channels, types, strict=True) if type_ == "rawfluorescence"}
    spectral = find_spectral_detectors(tuple(channel.name for channel in channels))
    has_unmixed = "unmixedfluorescence" in types or (
        spectral and sum(channel.name not in spectral for channel in preferred) >= 3
    )
    return [
        "not unmixed"
        if has_unmixed and channel.name in raw | spectral and type_ != "unmixedfluorescence"
        else None
        if channel in preferred
        else "second channel of a detector"
        for channel, type_ in zip(channels, types, strict=True)
    ]


@lru_cache(64)
def find_spectral_detectors(names: tuple[str, ...]) -> set[str]:
    """Return the raw detectors of a spectral cytometer, such as "UV1-A" and "YG10-A"."""
    if len(names) < _MIN_SPECTRAL_DETECTORS:
        return set()
    found = {name for name in names if _SPECTRAL_DETECTOR.fullmatch(split_detector(name)[0])}
    is_spectral = len({split_detector(name)[0] for name in found}) >= _MIN_SPECTRAL_DETECTORS
    return found if is_spectral else set()


def find_transformed_channels(
    values: np.ndarray, ranges: Sequence[float], is_mass: bool, scatter: np.ndarray
) -> np.ndarray:
    """Return a mask of the signal channels whose `values` are transformed already.

    `ranges` has each channel's $PnR, and `scatter` the values of the scatter channels. Small
    values alone are no proof, as unstained cells and dim isotopes have them too.
    """
    mask = np.zeros(values.shape[1], bool)
    first_maxima = np.abs(values[:16]).max(axis=0, initial=0).tolist()
    if not len(values) or min(first_maxima, default=np.inf) > _MAX_TRANSFORMED_OUTLIER:
        is_candidate = len(mask) > 3 and max(first_maxima) < _MAX_AXIS_VALUE and not is_mass
        return mask | (is_candidate and _are_axis_positions(values, scatter))
    if is_mass and 2 * sum(m > _MAX_TRANSFORMED_OUTLIER for m in first_maxima) > len(mask):
        return mask
    values = np.array(values.T, order="C")
    values[~np.isfinite(values)] = 0
    maxima = np.where(values.min(axis=1) < _MIN_TRANSFORMED, np.inf, values.max(axis=1))
    is_small = maxima <= _MAX_TRANSFORMED
    if (maxima <= _MAX_TRANSFORMED_OUTLIER).all() and not scatter.shape[1]:
        return mask | (values != np.rint(values)).any()
    is_small[is_small] = (values[is_small] % 1).any(axis=1) | (maxima[is_small] == 0)
    is_majority = 2 * np.count_nonzero(is_small & (maxima > 0)) >= len(mask)
    if is_mass and not is_majority:
        return mask
    # On a wide scale, the noise of a detector alone exceeds the bounds.
    limits = np.asarray(ranges)[is_small]
    is_wide_scale = not is_mass and (limits >= 2**16).all()
    if (is_wide_scale and is_majority) or _has_bimodal_row(values[is_small]):
        return is_small
    if not is_small.all():
        return mask
    # Noise has a tail that logarithms lack.
    has_short_tail = ((maxima > 2) & (maxima < 2 * np.median(values, axis=1))).any()
    return mask | (has_short_tail or ((limits > 0) & (limits <= 32)).all())


def _has_bimodal_row(values: np.ndarray) -> bool:
    """Kurtosis less squared skewness is 3 for normal and Poisson noise, and 1 for two modes."""
    if values.shape[1] < 64:
        return False
    deviations = values - values.mean(axis=1, keepdims=True, dtype=np.float64)
    squares = deviations * deviations
    variance, third, fourth = (m.mean(axis=1) for m in (squares, squares * deviations, squares**2))
    return bool(((variance > 0.3) & (fourth * variance - third**2 < 2 * variance**3)).any())


def _are_axis_positions(values: np.ndarray, scatter: np.ndarray) -> bool:
    """Recognize a biexponential axis: zero is about a quarter up, and there is no long tail."""
    if len(values) < 100 or not scatter.shape[1] or not scatter[:16].max() > 8 * _MAX_AXIS_VALUE:
        return False
    maximum = values.max()
    return bool(
        200 < maximum < _MAX_AXIS_VALUE
        and np.median(values, axis=0).min() > maximum / 5
        and _has_bimodal_row(values.T)
    )
