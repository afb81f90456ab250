"""Taking a design's variables from the columns of a sample sheet."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from somscape._base.errors import InputError
from somscape._base.formatting import format_list, normalize_name
from somscape.comparison.design import Design, DesignVariables
from somscape.comparison.variables import Variable

#: Maps each column's name to a text for each sample.
type SampleSheet = Mapping[str, Sequence[str]]

_SUBJECT_NAME = re.compile(
    r"(id|study|unique)?(patient|pat|pt|subject|subj|donor|participant|volunteer|individual|person"
    r"|animal|mouse|rat|monkey|pig|fish|p(?=id)|pt(?=id)|usubj|case(?=id))"
    r"(id|identifier|no|nr|num|number|code|name|#)?"
)


def get_sheet_variable(
    sheet: SampleSheet, samples: Sequence[str], name: str, option: str
) -> Variable:
    """Return the column `name`, in any letter case, that was given for `option`."""
    if not sheet:
        raise InputError(
            f"{option} names a column of the sample sheet, but these results have none. Add "
            f"--samples SHEET.csv, with the columns file and {name}."
        )
    for header in sorted(sheet, key=lambda header: header != name):
        if header.casefold() == name.strip().casefold():
            _require_consistent_spelling(header, sheet[header])
            return Variable.from_values(sheet[header], samples, header)
    raise InputError(
        f"{option}: the sample sheet has no column {name!r}, but {format_list(list(sheet))}."
    )


def _require_consistent_spelling(header: str, cells: Sequence[str]) -> None:
    """Refuse to guess: "REF" and "Ref" are one group, but the genotypes "Aa" and "aa" are not."""
    spellings: dict[str, str] = {}
    for cell in cells:
        key = " ".join(normalize_name(cell, keep_separators=True).split()).rstrip(".")
        if (first := spellings.setdefault(key, cell)) != cell:
            raise InputError(
                f"The sample sheet's column {header!r} has both {first!r} and {cell!r}. Spell them "
                "alike if they are the same, else make them differ by more than case or spacing."
            )


def require_declared_subjects(
    sheet: SampleSheet, variables: DesignVariables, design: Design
) -> None:
    """Refuse a design that takes a subject's repeated samples in one group as independent."""
    if variables.subjects:
        return
    declared = [variables.groups, variables.pairs, variables.batches, *variables.covariates]
    declared_names = {variable.name for variable in declared if variable}
    units = dict(zip(design.units.tolist(), design.members.tolist(), strict=True)).values()
    for header, cells in sheet.items():
        if header in declared_names or not _SUBJECT_NAME.fullmatch(normalize_name(header)):
            continue
        counts = Counter((cells[i], design.groups.codes[i]) for i in units if cells[i])
        if len({subject for subject, _ in counts}) > 1 and max(counts.values()) > 1:
            (subject, _), count = counts.most_common(1)[0]
            raise InputError(
                f"The column {header} repeats: {subject!r} has {count} samples"
                f"{' in one group' if design.trend is None else ''}, and samples of one subject "
                f"are not independent. Add --subject {header} (subjects={header!r} in Python). "
                "If they are independent, give a column that differs for every sample instead."
            )
