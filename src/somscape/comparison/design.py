"""A study's design: which samples are tested, their independent units, and the model's terms."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from somscape._base.errors import InputError
from somscape._base.formatting import format_count, format_list, normalize_name
from somscape.comparison.variables import Factor, Variable

#: Up to this many groups, a product with their indicators is faster than `reduceat`.
_MAX_DENSE_CODES = 128
#: Covariates whose numbers are identifiers, not quantities.
_IDENTIFIER_NAME = re.compile(
    r"(batch|plate|run|site|center|centre|cohort|cage|litter|lot|experiment|replicate|operator"
    r"|instrument|patient|donor|subject|mouse|animal)(id|no|nr|number)?"
)


class ModelMatrix(NamedTuple):
    """The terms of a linear model, with a row for each observation.

    Attributes
    ----------
    tested, covariates : the columns whose coefficients are tested, and those adjusted for.
    blocks : codes from 0. Each block has its own intercept.
    """

    tested: np.ndarray
    covariates: np.ndarray
    blocks: np.ndarray


class DesignVariables(NamedTuple):
    """What the user said about the samples. Exactly one of `groups` and `trend` is set."""

    groups: Variable | None = None
    trend: Variable | None = None
    pairs: Variable | None = None
    subjects: Variable | None = None
    batches: Variable | None = None
    covariates: Sequence[Variable] = ()


class Design:
    """The model of a comparison. Its observations are units: the means of repeated samples.

    Attributes
    ----------
    title : the name of the tested variable.
    groups, pairs, batches : Factor over all samples. The reference group comes first, and a sample
        that is not tested has group -1. With a trend, there is the one group "all".
    trend : each sample's number, or None.
    contrasts : the names of the tested coefficients.
    members : the indices of the tested samples.
    units : the unit of each of `members`.
    model : a row for each unit.
    blocking : the name of the variable that forms `model.blocks`, or "".
    covariate_names : the variables in `model.covariates`, each with how it is coded.
    unit_name : the name of the variable by which samples are averaged, or "".
    notes : what the user should know about the design.
    """

    def __init__(
        self,
        samples: Sequence[str],
        is_usable: np.ndarray,
        variables: DesignVariables,
        reference: object = None,
    ) -> None:
        tested = variables.groups or variables.trend
        if tested is None or (variables.groups and variables.trend):
            raise InputError(
                "Test either groups (--group) or a trend (--trend). To adjust for the other, "
                "give it as a covariate (--covariate)."
            )
        if variables.trend and reference is not None:
            raise InputError(f"The reference {str(reference)!r} needs groups; a trend has none.")
        self.title, self._samples = tested.name, samples
        self.notes: list[str] = []
        self.trend = _parse_trend(tested) if variables.trend else None
        pairs, subjects, batches = variables.pairs, variables.subjects, variables.batches
        covariates = list(variables.covariates)
        self.has_covariates = bool(covariates)

        self._is_member = np.ones(len(samples), bool)
        self._exclude(~is_usable, "fewer than two rows to count")
        for variable in filter(None, (tested, pairs, subjects, batches, *covariates)):
            self._exclude(variable.is_missing, f"no value for {variable.name}")
        levels = tested.to_factor().codes if self.trend is None else _encode(self.trend)
        self._require_two_levels(tested, levels)

        if subjects and not pairs and self._varies_within(subjects, levels).mean() >= 0.5:
            pairs = subjects
        is_between_subjects = subjects is not None and pairs is None
        unit_variable = subjects or pairs
        unit_keys = unit_variable.to_factor().codes if unit_variable else np.arange(len(samples))
        if not is_between_subjects:
            unit_keys = unit_keys * len(samples) + levels
        if pairs:
            unit_keys = unit_keys * len(samples) + pairs.to_factor().codes
        blocking = pairs
        if batches and (pairs or (subjects and self._splits(batches, subjects))):
            covariates.insert(0, batches._replace(is_categorical=True))
        elif batches:
            blocking = batches
        blocks = blocking.to_factor().codes if blocking else np.zeros(len(samples), int)
        if blocking:
            self._exclude_uninformative_blocks(blocking, levels)

        self.members = np.flatnonzero(self._is_member)
        self.units = _encode(unit_keys[self.members])
        self.pairs, self.batches = (
            variable.to_factor() if variable else Factor.from_values(None, samples, "")
            for variable in (pairs, batches)
        )
        if self.trend is None:
            groups = tested.to_factor().select_samples(self._is_member)
            self.groups = groups.with_reference(reference)
            self.contrasts = self.groups.levels[1:]
            columns = np.eye(len(groups.levels))[self.groups.codes, 1:]
        else:
            self.groups = Factor(np.where(self._is_member, 0, -1), ["all"])
            self.contrasts, columns = [tested.name], self.trend[:, None]
        terms = [self._encode_covariate(variable) for variable in covariates]
        first_members = self.members[np.unique(self.units, return_index=True)[1]]
        self.model = ModelMatrix(
            self._average_units(columns),
            np.column_stack([np.empty((len(first_members), 0)), *(term for _, term in terms)]),
            _encode(blocks[first_members]),
        )
        self.blocking = blocking.name if blocking else ""
        self.covariate_names = [name for name, _ in terms]
        has_repeats = len(first_members) < len(self.members)
        self.unit_name = unit_variable.name if unit_variable and has_repeats else ""
        self._require_estimable(
            [(v.name, term) for v, (_, term) in zip(covariates, terms, strict=True)]
        )

    @property
    def has_replicates(self) -> bool:
        """False if each group is one sample, so that only rows can be tested."""
        return self.trend is not None or len(self.members) > len(self.groups.levels)

    def describe_contrasts(self) -> str:
        """Return text such as "treated (8) against control (8)", with the number of units."""
        if self.trend is not None:
            return f"The trend in {self.title} ({len(self.model.blocks)})"
        cells = np.unique(np.c_[self.groups.codes[self.members], self.units], axis=0)
        sizes = zip(self.groups.levels, np.bincount(cells[:, 0]), strict=True)
        reference, *others = (f"{level} ({size})" for level, size in sizes)
        return f"{format_list(others, 10)} against {reference}"

    def describe_units(self) -> str:
        return f"{self.unit_name} means" if self.unit_name else "samples"

    def describe_samples(self) -> str:
        text = format_count(len(self.members), "sample")
        return f"{text}, averaged by {self.unit_name}" if self.unit_name else text

    def sum_units(self, values: np.ndarray) -> np.ndarray:
        """Turn measure x sample `values` into measure x unit sums."""
        return sum_by_code(values[:, self.members], self.units)

    def expand_units(self, values: np.ndarray) -> np.ndarray:
        """Give each sample its unit's entry of measure x unit `values`; NaN if it is not tested."""
        expanded = np.full((len(values), len(self._samples)), np.nan)
        expanded[:, self.members] = values[:, self.units]
        return expanded

    def count_comparable(self, values: np.ndarray) -> np.ndarray:
        """Return, as measure x unit, how many of measure x sample `values` are known.

        The count is NaN if it is 0, or if no known value in the unit's block is of another group
        or trend value.
        """
        counts = self.sum_units(np.isfinite(values).astype(np.float64))
        cell_blocks, unit_cells = self._cells
        has_cell = sum_by_code(counts, unit_cells) > 0
        is_comparable = sum_by_code(has_cell.astype(np.float64), cell_blocks) > 1
        return np.where((counts > 0) & is_comparable[:, self.model.blocks], counts, np.nan)

    def average_known(self, values: np.ndarray) -> np.ndarray:
        """Return measure x unit means of the values that `count_comparable` counts."""
        return self.sum_units(np.where(np.isfinite(values), values, 0)) / self.count_comparable(
            values
        )

    @cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The block of each distinct (block, tested row), and each unit's index among those."""
        keys = np.c_[self.model.blocks, self.model.tested]
        cells, unit_cells = np.unique(keys, axis=0, return_inverse=True)
        return cells[:, 0].astype(np.intp), unit_cells

    def _average_units(self, columns: np.ndarray) -> np.ndarray:
        return (self.sum_units(columns.T) / np.bincount(self.units)).T

    def _exclude(self, is_excluded: np.ndarray, reason: str) -> None:
        if names := list(compress(self._samples, is_excluded & self._is_member)):
            self.notes.append(f"Left out, having {reason}: {format_list(names, 8)}.")
        self._is_member &= ~is_excluded

    def _require_two_levels(self, tested: Variable, levels: np.ndarray) -> None:
        if len(np.unique(levels[self._is_member])) < 2:
            texts = list(compress(tested.texts, self._is_member))
            actual = f"every sample has {texts[0]!r}" if texts else "no sample has a value"
            expected = "two groups" if self.trend is None else "two values"
            message = f"A comparison needs {expected} in {tested.name}, but {actual}."
            raise InputError(" ".join([message, *self.notes]))

    def _varies_within(self, variable: Variable, levels: np.ndarray) -> np.ndarray:
        """Return, for each value of `variable` among the members, whether `levels` vary in it."""
        codes = variable.to_factor().select_samples(self._is_member).codes
        distinct = np.unique(np.c_[codes, levels][self._is_member], axis=0)
        return np.bincount(distinct[:, 0]) > 1

    def _splits(self, batches: Variable, subjects: Variable) -> bool:
        return bool(self._varies_within(subjects, batches.to_factor().codes).any())

    def _exclude_uninformative_blocks(self, blocking: Variable, levels: np.ndarray) -> None:
        is_informative = self._varies_within(blocking, levels)
        if not is_informative.any():
            raise InputError(
                f"{self.title} is confounded with {blocking.name}: no value of {blocking.name} "
                f"has samples with two values of {self.title}, so their effects cannot be "
                "separated. For repeated samples of subjects that are each in one group, use "
                "--subject (subjects= in Python)."
            )
        codes = blocking.to_factor().select_samples(self._is_member).codes
        reason = f"no sample with the same {blocking.name} and another {self.title}"
        self._exclude(~is_informative[codes], reason)

    def _encode_covariate(self, variable: Variable) -> tuple[str, np.ndarray]:
        """Return a covariate's description, and its columns for each unit."""
        texts = np.where(self._is_member, variable.texts, "").tolist()
        variable = variable._replace(texts=texts)
        factor = variable.to_factor()
        if not (
            variable.is_categorical or _IDENTIFIER_NAME.fullmatch(normalize_name(variable.name))
        ):
            numbers, invalid = variable.parse_numbers(allow_prefix=False)
            if not invalid:
                return f"{variable.name} (numeric)", self._average_units(numbers[:, None])
            if len(np.unique(numbers[np.isfinite(numbers)])) > max(len(set(invalid)), 2):
                raise InputError(
                    f"The covariate {variable.name} mixes numbers with {invalid[0]!r}. Write a "
                    "number in the same unit there, or leave the cell empty."
                )
        columns = self._average_units(np.eye(len(factor.levels))[factor.codes, 1:])
        return f"{variable.name} ({format_count(len(factor.levels), 'level')})", columns

    def _require_estimable(self, terms: list[tuple[str, np.ndarray]]) -> None:
        tested, _, blocks = self.model
        block_sizes = np.bincount(blocks)

        def compute_rank(terms: list[tuple[str, np.ndarray]], *extra: np.ndarray) -> int:
            matrix = np.vstack(
                [np.zeros(len(blocks)), *(c.T for _, c in terms), *(c.T for c in extra)]
            )
            centered = matrix - (sum_by_code(matrix, blocks) / block_sizes)[:, blocks]
            return (
                len(block_sizes)
                + find_column_basis(drop_absorbed_rows(centered, matrix).T).shape[1]
            )

        def is_confounded(terms: list[tuple[str, np.ndarray]]) -> bool:
            return compute_rank(terms, tested) < compute_rank(terms) + tested.shape[1]

        blocking = [self.blocking] if self.blocking else []
        if is_confounded(terms):
            for term in list(terms):  # Reduce to the covariates that cause it.
                if is_confounded(others := [other for other in terms if other is not term]):
                    terms = others
            names = format_list([*(name for name, _ in terms), *blocking])
            raise InputError(
                f"{self.title} is confounded with {names}, so their effects cannot be separated. "
                "Remove one of these terms; if it identifies subjects, give it as --subject "
                "(subjects= in Python)."
            )
        if self.has_replicates and (rank := compute_rank(terms, tested)) >= len(blocks):
            names = format_list([self.title, *blocking, *(name for name, _ in terms)])
            units = f"values of {self.unit_name}" if self.unit_name else "samples"
            raise InputError(
                f"The design has no residual degrees of freedom: {len(blocks)} {units} must fit "
                f"{rank} coefficients for {names}. Add samples, or remove a term."
            )


def sum_by_code(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Sum the columns of `values` that share a code. Every code from 0 must occur."""
    order = np.argsort(codes, kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    if len(starts) == len(codes):
        return values[:, order]
    if len(starts) <= _MAX_DENSE_CODES:
        return values @ np.eye(len(starts))[codes]
    return np.add.reduceat(values[:, order], starts, axis=1)


def drop_absorbed_rows(centered: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Drop the rows of which centering has left only rounding errors."""
    return centered[np.linalg.norm(centered, axis=1) > 1e-12 * np.linalg.norm(original, axis=1)]


def find_column_basis(matrix: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span those of `matrix`, whatever their units."""
    norms = np.linalg.norm(matrix, axis=0)
    vectors, singular_values, _ = np.linalg.svd(matrix / np.where(norms, norms, 1), False)
    return vectors[:, singular_values > 1e-10]


def _encode(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _parse_trend(variable: Variable) -> np.ndarray:
    numbers, invalid = variable.parse_numbers(allow_prefix=True)
    if invalid:
        raise InputError(
            f"The trend {variable.name} must be numbers in one unit, but has "
            f"{format_list([repr(text) for text in dict.fromkeys(invalid)], 4)}."
        )
    return numbers
