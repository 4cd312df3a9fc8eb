#!/usr/bin/env python3
"""Reads `run.py --photon NEW --baseline OLD --json` from standard input, and compares the builds.

The old build runs twice. A cell's speed is the median, over the rounds, of the new build's against
each of those two, and its noise is how far the same measure sets them apart. Exits with 1 if a cell
loses more than its row's typical noise and its own.
"""

import json
import statistics
import sys

from results import Result, size_text
from score import TARGETS, advantage


def ratios(ours: Result, theirs: Result) -> list[float]:
    """How many times better `ours` is in each round, unless the CPUs moved apart or together."""
    every, steady = [], []
    for our, their in zip(ours["rounds"], theirs["rounds"], strict=True):
        ratio = advantage({**ours, "median": our["value"]}, {"median": their["value"]})
        hops = our["hops"] + their["hops"]
        every.append(ratio)
        if max(hops) < 2 * min(hops):
            steady.append(ratio)
    return steady or every


def compare(row: str, results: list[Result]) -> bool:
    """Prints one row's cells, and says whether all of them hold."""
    by_cell: dict[tuple[str, str, int], dict[str, Result]] = {}
    for result in results:
        name, _, build = result["contestant"].partition("@")
        if name == row and "median" in result:
            cell = (result["memory"], result["test"], result["size"])
            by_cell.setdefault(cell, {})[build] = result
    cells = {cell: builds for cell, builds in by_cell.items() if len(builds) == 3}
    noises = {
        cell: abs(statistics.median(ratios(builds["again"], builds["before"])) - 1)
        for cell, builds in cells.items()
    }
    holds = True
    for cell, builds in cells.items():
        (memory, test, size), new = cell, builds[""]
        old = statistics.mean(builds[build]["median"] for build in ("before", "again"))
        speed = statistics.median(ratios(new, builds["before"]) + ratios(new, builds["again"]))
        lost = 1 - speed > max(noises[cell], statistics.mean(noises.values()))
        holds &= not lost
        print(
            f"{row:14} {memory:4} {test:4} {size_text(size):>4} {old:9.2f} {new['median']:9.2f}"
            f" {new['unit']:5} speed {speed:.2f} noise {noises[cell]:.2f}{'  LOST' * lost}"
        )
    return holds


def main() -> int:
    results = json.load(sys.stdin)["results"]
    return int(not all([compare(row, results) for row in TARGETS]))


if __name__ == "__main__":
    sys.exit(main())
