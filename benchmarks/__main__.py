"""Run the `bench_*` modules, each of which yields `Result` rows from `run()`, and print a table."""

import argparse
from importlib import import_module
from pathlib import Path

from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.harness import THREADS, Result

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))


def format_duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def format_table_row(result: Result) -> str:
    peer = ratio = target = ""
    if result.peer_seconds is not None:
        factor = result.peer_seconds / result.seconds
        peer, ratio = f"{result.peer} {format_duration(result.peer_seconds)}", f"{factor:,.1f}x"
        if result.target:
            target = f"{result.target:g}x" + ("" if factor >= result.target else " **missed**")
    elif result.target:
        met = result.seconds <= result.target
        target = format_duration(result.target) + ("" if met else " **missed**")
    cells = [result.job, format_duration(result.seconds), peer, ratio, target, result.note]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(NAMES)}, or NAME.FUNCTION for one part of it"
    )
    for name in parser.parse_args().names or NAMES:
        module_name, _, function_name = name.partition(".")
        module = import_module(f"benchmarks.bench_{module_name}")
        print(f"\n### {name}\n\n| Job | somscape | Peer | Ratio | Target | Note |\n{'|---' * 6}|")
        with threadpool_limits(THREADS):
            for result in getattr(module, function_name or "run")():
                print(format_table_row(result), flush=True)
        # An OpenBLAS older than the processor selects slow kernels, which inflates the ratios.
        kernels = {pool["architecture"] for pool in threadpool_info() if pool.get("architecture")}
        print(f"\nBLAS kernels: {', '.join(sorted(kernels))}. OPENBLAS_CORETYPE chooses others.")


if __name__ == "__main__":
    main()
