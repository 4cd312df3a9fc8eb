#!/usr/bin/env python3
"""Prints the tables of docs/performance.md, from the output of `run.py --json`, as Markdown.

There is a table for each placement that the run met. A ratio that misses its target is bold, and
a dagger marks a library from `--prefix`.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from chart import LIBRARIES, TITLES, size_text, value_text
from results import Result
from score import TARGETS, advantage, target, toughest


def placed(results: list[Result], low: float, high: float) -> list[Result]:
    """The results again, from only the rounds whose hop times are in the range."""
    again = []
    for result in results:
        rounds = result.get("rounds", [])
        kept = [r["value"] for r in rounds if low < min(r["hops"]) and max(r["hops"]) <= high]
        if kept:
            again.append(
                dict(result, median=statistics.median(kept), rounds_in_placement=len(kept))
            )
    return again


def ratio_text(ours: Result, rival: Result) -> str:
    ratio = advantage(ours, rival)
    return f"{ratio:.2f}" if ratio >= target(ours) else f"**{ratio:.2f}**"


def rival_name(rival: Result) -> str:
    name, _, prefix = rival["contestant"].partition("@")
    return LIBRARIES[name.split("-")[0]] + "†" * bool(prefix)


def table(results: list[Result], row: str) -> list[str]:
    rivals, floor_name, _, _ = TARGETS[row]
    with_c = row == "photon-shm"
    lines = [["memory", "test", "Photon", "best peer", "ratio", "floor"] + ["C ratio"] * with_c]
    lines.append(["---"] * len(lines[0]))
    for ours in results:
        if ours["contestant"] != row or not (rival := toughest(ours, results, rivals)):
            continue
        floor = toughest(ours, results, (floor_name,))
        cells = [ours["memory"], f"{TITLES[ours['test']]}, {size_text(ours['size'])}"]
        cells += [value_text(ours), f"{value_text(rival)}, {rival_name(rival)}"]
        cells += [ratio_text(ours, rival), value_text(floor) if floor else ""]
        if with_c:
            same = [result for result in results if result["memory"] == ours["memory"]]
            c = toughest(ours, same, ("libphoton-shm",))
            cells.append(ratio_text(c, rival) if c else "")
        lines.append(cells)
    return [f"| {' | '.join(cells)} |" for cells in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN.json")
    parser.add_argument("--row", choices=["photon-shm", "photon-tcp"], default="photon-shm")
    parser.add_argument("--border", type=float, default=135, help="the longest near hop, in ns")
    args = parser.parse_args()
    results: list[Result] = json.loads(args.run.read_bytes())["results"]
    hops = [hop for result in results for r in result.get("rounds", []) for hop in r["hops"]]
    for low, high in [(0, args.border), (args.border, math.inf)]:
        if within := [hop for hop in hops if low < hop <= high]:
            print(f"A cache line crosses between the CPUs in {statistics.median(within):.0f} ns.\n")
            print(*table(placed(results, low, high), args.row), "", sep="\n")


if __name__ == "__main__":
    main()
