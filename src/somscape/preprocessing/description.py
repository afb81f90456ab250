"""A short description of the decisions of a fit."""

from collections.abc import Iterator, Mapping

from somscape._base.formatting import format_count, format_list
from somscape._data.column_roles import find_embeddings
from somscape.preprocessing.encoding import FeatureEncoder
from somscape.preprocessing.names import build_titles
from somscape.preprocessing.selection import CATEGORICAL, FittedColumns
from somscape.preprocessing.transforms import Transform


def describe_columns(columns: FittedColumns) -> list[str]:
    titles = build_titles(columns.schema)
    used = {titles[name]: columns.transforms[name] for name in columns.transformer.names}
    names = list(used)
    is_embedding = any(
        [column.name for column in group] == names
        for group in find_embeddings(columns.schema).values()
    )
    listed = (
        f"{names[0]} to {names[-1]}" if is_embedding and len(names) > 12 else format_list(names)
    )
    lines = [f"Using {len(used):,} of {len(titles):,} columns: {listed}."]
    excluded = _group_keys(
        {
            titles[c.name]: c.left_out
            for c in columns.schema
            if c.left_out and c.left_out != CATEGORICAL
        }
    )
    lines += [f"Left out ({why}): {format_list(names, 12)}." for why, names in excluded.items()]
    for kind, names in _group_keys({name: t.kind for name, t in used.items()}).items():
        formulas = _group_keys({name: _format_formula(used[name]) for name in names})
        if len(formulas) > 2:
            items = [f"{name} {str(used[name]).removeprefix(kind)}" for name in names]
            heading = "asinh, with the cofactors" if kind == "asinh" else "logicle (T, W, M, A) of"
            lines.append(f"Transform: {heading} {format_list(items)}.")
            continue
        for formula, members in formulas.items():
            scope = f" for {format_list(members, 12)}" if len(members) < len(used) else ""
            lines.append(f"Transform: {formula}{scope}.")
    return [*lines, *columns.notes, *_describe_encoder(columns.encoder)]


def _describe_encoder(encoder: FeatureEncoder) -> Iterator[str]:
    if reduction := encoder.reduction:
        components = format_count(reduction.axes.shape[1], "principal component")
        fraction = reduction.retained_fraction
        yield f"The columns are reduced to {components}, with {fraction:.0%} of their variance."
    if columns := [
        f"{c.name} ({format_count(len(c.levels), 'level')})" for c in encoder.categorical
    ]:
        yield f"Categories are one-hot encoded, each weighing as a column: {format_list(columns)}."


def _format_formula(transform: Transform) -> str:
    if transform.kind == "asinh":
        return f"asinh(x/{transform.parameters[0]:g})"
    return "log10" if transform.kind == "log" else str(transform)


def _group_keys(values: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, value in values.items():
        groups.setdefault(value, []).append(key)
    return groups
