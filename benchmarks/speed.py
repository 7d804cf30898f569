"""Times `step()` beside the peer's and the limit, interleaved in one process."""

import argparse
import math

import downslope as ds
from benchmarks.limit import Limit
from benchmarks.rows import RIVALS, ROWS
from benchmarks.timing import median_times
from benchmarks.workloads import (
    OTHER_SHAPES,
    WORKLOADS,
    hardware,
    make_params,
    print_header,
    print_row,
)


def measure(row, workload, seconds):
    makers = [lambda params: ds.build(params, row.recipe), *row.peers]
    if row.passes:
        makers.append(lambda params: Limit(params, row.passes, row.widths))
    shapes = list(filter(row.keeps, (WORKLOADS | OTHER_SHAPES)[workload]))
    sets = [make_params(shapes, row.dtype) for _ in makers]
    contenders = [(params, make(params)) for params, make in zip(sets, makers, strict=True)]
    ours, *others = median_times(contenders, seconds, row.period, math.inf if row.compiles else 30)
    limit = others.pop() if row.passes else None
    peer, target = min(others), row.targets.get(workload, row.targets["gpt"])
    verdict = "met" if peer / ours >= target else "missed"
    if verdict == "missed" and limit and limit / ours >= 0.9:
        verdict = "at the limit"
    limit_cells = (f"{limit:.2f}", f"{limit / ours:.0%}") if limit else ("", "")
    print_row(
        row.name,
        workload,
        row.peer_name,
        f"{ours:.2f}",
        f"{peer:.2f}",
        f"{peer / ours:.2f}x",
        f"{target}x",
        *limit_cells,
        verdict,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(row.name for row in ROWS))
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--workload", choices=WORKLOADS | OTHER_SHAPES)
    parser.add_argument("--rivals", action="store_true", help="beside the peers that compile")
    parser.add_argument("--seconds", type=float, default=8, help="least time for each line")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(names):
        parser.error(f"no row is called {min(unknown)}")
    print(hardware(), end="\n\n")
    print_header(
        "row",
        "workload",
        "peer",
        "ours, ms",
        "peer, ms",
        "ratio",
        "target",
        "limit, ms",
        "of limit",
        "verdict",
    )
    for row in RIVALS if args.rivals else ROWS:
        for workload in [args.workload] if args.workload in OTHER_SHAPES else row.targets:
            if row.name in (args.rows or names) and args.workload in (None, workload):
                measure(row, workload, args.seconds)


if __name__ == "__main__":
    main()
