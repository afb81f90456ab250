"""Deciding which channels of a data set still need compensation."""

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_list
from somscape._data.channels import find_spectral_detectors, is_compensated
from somscape._data.matrices import select_finite_rows
from somscape._data.schema import Column
from somscape.io.fcs.spillover import Spillover, parse_spillover
from somscape.io.fcs.text import Keywords

_MIN_EVENTS = 100
#: Cytek's identity matrix has an off-diagonal element of 1e-6.
_IDENTITY_TOLERANCE = 1e-5


def plan_compensation(
    keywords: Keywords, schema: tuple[Column, ...], events: np.ndarray, explicit: Spillover | None
) -> tuple[Spillover | None, list[str]]:
    """Return the matrix to apply, if any, and notes that explain the decision.

    `events` is a sample of uncompensated values. `given` replaces the matrix in `keywords`.
    """
    channels = [column.name for column in schema]
    spillover = (
        explicit.match_channels(channels) if explicit else parse_spillover(keywords, channels)
    )
    fitted = [c.name for c in schema if not c.left_out and c.measurement_type == "linear"]
    notes = []
    if not explicit and find_spectral_detectors(tuple(fitted)):
        notes.append("Not unmixed: its channels are raw spectral detectors, not markers.")
    if spillover is None:
        return None, notes
    absent = [name for name in spillover.names if name not in channels]
    if explicit and absent:
        raise InputError(
            f"it lacks channels of the compensation matrix: {format_list(absent)}. "
            f"It has {format_list(channels)}."
        )
    mixed = spillover.drop_unmixed_channels().names or spillover.names
    if not explicit and any(map(is_compensated, channels if absent else mixed)):
        return None, ["Its channels are compensated already, so its matrix is not applied again."]
    if absent:
        notes.append(f"Its spillover matrix names absent channels, ignored: {format_list(absent)}.")
        spillover = spillover.select_channels([name in channels for name in spillover.names])

    transformed = {column.name for column in schema if column.measurement_type == "transformed"}
    is_linear = [name not in transformed for name in spillover.names]
    if not all(is_linear):
        notes.append("Channels that are transformed already are not compensated.")
    spillover = spillover.select_channels(is_linear).drop_unmixed_channels()
    identity = np.eye(len(spillover.names))
    if np.abs(spillover.matrix - identity).max(initial=0) < _IDENTITY_TOLERANCE:
        types = keywords.get_channel_values("$P{}TYPE", len(channels))
        if all(is_linear) and not any(text.lower().startswith("unmixed") for text in types):
            notes.append("Not compensated: the spillover matrix is the identity.")
        return (spillover if spillover.names else None), notes

    values = events[:, [channels.index(name) for name in spillover.names]]
    is_processed = "transformation" in keywords or "flowCore_$P1Rmax" in keywords
    is_done = _find_compensated_channels(spillover, values, is_processed, not all(is_linear))
    if explicit and all(is_linear):
        if is_done.any():
            notes.append("Its events look compensated already; the given matrix is still applied.")
    elif is_done.any():
        subject = (
            "its channels"
            if is_done.all()
            else format_list(np.array(spillover.names)[is_done].tolist())
        )
        notes.append(f"Judged from the events, {subject} need no further compensation.")
        matrix = np.where(is_done, identity, spillover.matrix)
        spillover = Spillover(spillover.names, matrix).drop_unmixed_channels()
        if not spillover.names:
            return None, notes
    notes.append(f"Compensated with {'the given' if explicit else 'its own'} spillover matrix.")
    return spillover, notes


def _find_compensated_channels(
    spillover: Spillover, values: np.ndarray, is_processed: bool, default: bool
) -> np.ndarray:
    """Return a mask of the channels whose values lack the spillover that the matrix predicts.

    An uncompensated value is at least the light that other dyes spill into its detector, so one
    far below that is a violation, and those of unstained cells form a sharp edge at it.
    `is_processed` lowers the evidence required, for files that flowCore wrote. `default` applies
    to the channels without evidence.
    """
    inverse, values = spillover.inverse, select_finite_rows(values)
    event_count = len(values)
    if event_count < _MIN_EVENTS:
        return np.full(len(inverse), default)
    values = np.array(values.T, np.float32, order="C")
    off_diagonal = spillover.matrix - np.diag(spillover.matrix.diagonal())
    with np.errstate(all="ignore"):
        dyes = np.maximum(inverse.T.astype(np.float32) @ values, 0)
        spill = off_diagonal.T.astype(np.float32) @ dyes
        negatives = np.minimum(values, 0)
        noise = -negatives.sum(axis=1) / np.maximum(np.count_nonzero(negatives, axis=1), 1)
        ratios, is_bright = values / spill, spill > 4 * noise[:, None]
        on_edge = np.count_nonzero((np.abs(ratios - 1) < 0.15) & is_bright, axis=1)
        below_edge = np.count_nonzero((ratios < 0.8) & is_bright, axis=1)
        # A detector that clips at zero has no negative values, so its median bounds the noise.
        noise = np.where(noise > 0, noise, np.sort(values[:, ::8])[:, event_count // 16])
        is_violation = (ratios < 0.3) & (spill - values > 4 * noise[:, None])
        is_violation &= spill > 2 * noise[:, None]
    violations = np.count_nonzero(is_violation, axis=1)
    min_count = event_count * (0.02 if is_processed else 0.05)
    if default or (
        is_violation.any(axis=0).sum() > min_count and 2 * violations.sum() > on_edge.sum()
    ):
        return (on_edge < min_count) | (10 * below_edge > on_edge)
    return (violations > 2 * min_count) & (violations > 10 * on_edge)
