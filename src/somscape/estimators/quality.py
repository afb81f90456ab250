"""`check_quality`: the quality flags of any input, as a table."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from somscape._parallel.executor import get_executor
from somscape._parallel.threads import limit_threads
from somscape.io.dataset import open_source
from somscape.preprocessing.quality_control import assess_samples, describe_clock_faults
from somscape.preprocessing.quality_control_events import QualityFlag

logger = logging.getLogger("somscape")


def check_quality(source: Any, *, n_jobs: int = -1) -> pd.DataFrame:
    """Flag the rows of cytometry data that an analyst would remove. Each sample is judged alone.

    Parameters
    ----------
    source : paths, a DataFrame, or anything else that `read` takes or returns.

    Returns
    -------
    A line for each row, with the booleans `time_anomaly`, `margin`, `doublet`, `bead` and
    `event_length`; and first `sample`, if there are several. A flag is False where a sample lacks
    its channels. A sample that cannot be checked over time is logged with the reason.
    """
    with limit_threads(n_jobs):
        source = open_source(source)
        qualities = assess_samples(source.get_acquisitions(), get_executor(source, n_jobs))
    for message in describe_clock_faults(source.samples, qualities):
        logger.warning(message)
    blocks = [qualities[chunk.sample].flags.get_flags(chunk) for chunk in source.get_chunks()]
    flags = source.restore_row_order(np.concatenate([np.empty(0, np.uint8), *blocks]))
    columns: dict[str, Any] = {flag.key: flags & flag.value > 0 for flag in QualityFlag}
    if len(source.samples) > 1:
        codes = np.arange(len(source.samples), dtype=np.int32).repeat(source.count_rows())
        samples = pd.Categorical.from_codes(source.restore_row_order(codes), list(source.samples))
        columns = {"sample": samples} | columns
    return pd.DataFrame(columns, source.get_row_labels(), copy=False)
