"""Reading a workspace and an FCS file, and finding the rows of every gate, beside FlowKit.

FlowKit needs pandas 2, so FLOWKIT_PYTHON names the interpreter of another environment that has it.
"""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import somscape
from benchmarks.harness import Result, get_data_directory, measure_seconds

_EIGHT_COLOR = "8_color_data_set/fcs_files/101_DEN084Y5_15_E01_008_clean.fcs"
_JOBS = {
    "8_color_data_set/8_color_ICS.wsp": _EIGHT_COLOR,
    "8_color_data_set/reused_quad_gate_with_child.wsp": _EIGHT_COLOR,
    "8_color_data_set/8_color_ICS.xml": _EIGHT_COLOR,
    "simple_diamond_example/test_data_diamond_biex_rect.wsp": (
        "simple_diamond_example/test_data_diamond_01.fcs"
    ),
}
_FLOWKIT_SCRIPT = """
import sys, timeit, flowkit
def apply_gates(gates, events):
    sample = flowkit.Sample(events, subsample=1)
    if gates.endswith(".xml"):
        return flowkit.parse_gating_xml(gates).gate_sample(sample)
    workspace = flowkit.Workspace(gates, fcs_samples=sample)
    workspace.analyze_samples(sample_id=sample.id, use_mp=False, cache_events=True)
print(min(timeit.repeat(lambda: apply_gates(*sys.argv[1:]), number=1, repeat=3)))
"""


def run() -> Iterator[Result]:
    if directory := get_data_directory():
        for names in _JOBS.items():
            yield _measure_job(*(directory / "gates/flowkit" / name for name in names))


def _measure_job(gates: Path, events: Path) -> Result:
    seconds = measure_seconds(lambda: somscape.read_gates(gates).apply(events))
    job = "{}: {:,} rows, {} gates".format(
        gates.name, *somscape.read_gates(gates).apply(events).shape
    )
    if not (python := os.environ.get("FLOWKIT_PYTHON")):
        return Result(job, seconds)
    command = [python, "-c", _FLOWKIT_SCRIPT, gates, events]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return Result(job, seconds, "FlowKit", float(output), 5)
