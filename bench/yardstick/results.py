"""From rounds to results, and from results to a table."""

import math
import statistics
from typing import Any

from contestants import KIB, MIB, TESTS, Case, Entry

Result = dict[str, Any]


def placement(ran: list[Entry], wanted: str) -> tuple[tuple[float, float], str]:
    """Returns the range of hop times to report on, and a sentence about it.

    A hypervisor moves the two CPUs between cores that share a cache ("near") and cores
    that do not ("far"). Rounds taken in different placements cannot be compared.
    """
    hops = sorted(x for e in ran for rounds in e.samples.values() for r in rounds for x in r[1:])
    if not hops:
        return (0, 0), "no results"
    border = 3 * hops[len(hops) // 50]
    near, far = [x for x in hops if x <= border], [x for x in hops if x > border]
    if wanted == "commonest":
        wanted = "near" if len(near) >= len(far) else "far"
    seen = ", ".join(
        f"{name} {statistics.median(group):.0f} ns ({len(group) / len(hops):.0%})"
        for name, group in [("near", near), ("far", far)]
        if group
    )
    ranges = {"near": (0, border), "far": (border, math.inf), "any": (0, math.inf)}
    return ranges[wanted], f"cache-line hop: {seen}; showing {wanted}"


def summarize(ran: list[Entry], cases: list[Case], hop_range: tuple[float, float]) -> list[Result]:
    low, high = hop_range
    results = []
    for entry in ran:
        for test, size in cases:
            case = (test, size)
            if case not in entry.samples and case not in entry.errors:
                continue
            _, unit, convert = TESTS[test]
            result: Result = dict(contestant=entry.name, memory=entry.memory, variant=entry.label)
            result.update(test=test, size=size, unit=unit)
            if case in entry.errors:
                result["error"] = entry.errors[case]
            else:
                rounds = [(convert(size, ns), hops) for ns, *hops in entry.samples[case]]
                kept = [value for value, hops in rounds if low < min(hops) and max(hops) <= high]
                values = kept or [value for value, _ in rounds]
                median = statistics.median(values)
                spread = statistics.median(abs(value - median) for value in values) / median
                result.update(median=median, spread=spread, rounds_in_placement=len(kept))
                result["rounds"] = [dict(value=value, hops=hops) for value, hops in rounds]
            results.append(result)
    return results


def size_text(size: int) -> str:
    for unit, letter in [(MIB, "M"), (KIB, "K")]:
        if size % unit == 0:
            return f"{size // unit}{letter}"
    return str(size)


def cell_text(candidates: list[Result]) -> str:
    good = [result for result in candidates if "median" in result]
    if not good:
        return "FAILED " if candidates else "- "
    placed = [result for result in good if result["rounds_in_placement"]]
    choose = min if good[0]["unit"] == "ns" else max
    best = choose(placed or good, key=lambda result: result["median"])
    value = best["median"]
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    mark = "?" if len(placed) < len(good) else "~" if best["spread"] > 0.1 else " "
    return f"{value:.{digits}f}{mark}"


def print_table(results: list[Result], cases: list[Case], every_variant: bool) -> None:
    rows: dict[str, dict[Case, list[Result]]] = {}
    for result in results:
        key = [result["contestant"], result["memory"]] + [result["variant"]] * every_variant
        row = rows.setdefault(" ".join(key), {})
        row.setdefault((result["test"], result["size"]), []).append(result)
    table = [
        ["", *(f"{test} {size_text(size)} " for test, size in cases)],
        ["", *(TESTS[test].unit + " " for test, _ in cases)],
        *([name, *(cell_text(row.get(case, [])) for case in cases)] for name, row in rows.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]))
    print("~ rounds disagree by over 10%; ? an idiom never ran in this placement; - not offered")
