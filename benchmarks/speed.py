"""Times `step()` beside the peer's and the limit, interleaved in one process."""

import argparse
import math
import statistics
from functools import partial

import downslope as ds
from benchmarks.limit import Limit
from benchmarks.rows import RIVALS, ROWS
from benchmarks.timing import COMPARISON, add_arguments, comparison, in_runs, median_times
from benchmarks.workloads import (
    OTHER_SHAPES,
    WORKLOADS,
    hardware,
    make_params,
    print_header,
    print_row,
)


def measure(row, workload, seconds):
    """The milliseconds of our step, of the fastest peer's, and of the limit if there is one."""
    shapes = list(filter(row.keeps, (WORKLOADS | OTHER_SHAPES)[workload]))

    def contender(make):
        params = make_params(shapes, row.dtype)
        return params, make(params)

    steppers = list(map(contender, [partial(ds.build, recipe=row.recipe), *row.peers]))
    timed = partial(median_times, seconds=seconds, period=row.period)
    if row.compiles:
        timed = partial(timed, patience=math.inf)
    if not row.passes:
        ours, *peers = timed(steppers)
        return ours, min(peers), None
    # Each follows the limit's loop, so that none finds its code in the cache thanks to another.
    limit = contender(partial(Limit, passes=row.passes, widths=row.widths))
    times = timed([it for stepper in steppers for it in (stepper, limit)])
    return times[0], min(times[2::2]), statistics.median(times[1::2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(row.name for row in ROWS))
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--workload", choices=WORKLOADS | OTHER_SHAPES)
    parser.add_argument("--rivals", action="store_true", help="beside the peers that compile")
    add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(names):
        parser.error(f"no row is called {min(unknown)}")
    lines = [
        (row, workload)
        for row in (RIVALS if args.rivals else ROWS)
        for workload in ([args.workload] if args.workload in OTHER_SHAPES else row.workloads)
        if row.name in (args.rows or names) and args.workload in (None, workload)
    ]
    print(hardware(), end="\n\n")
    print_header("row", "workload", "peer", *COMPARISON, "limit, ms", "of limit")
    for (row, workload), runs in in_runs(lines, lambda it: measure(*it, args.seconds), args.runs):
        ours, peer, limits = zip(*runs, strict=True)
        limit_cells = "", ""
        if row.passes:
            share = statistics.median(limit / own for own, _, limit in runs)
            limit_cells = f"{statistics.median(limits):.2f}", f"{share:.0%}"
        print_row(row.name, workload, row.peer_name, *comparison(ours, peer), *limit_cells)


if __name__ == "__main__":
    main()
