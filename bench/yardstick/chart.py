#!/usr/bin/env python3
"""Draws Photon beside its peers, from the output of `run.py --json`, as SVG on standard output.

There is a panel for each test and size, in which a longer bar is always faster. Its verdict is
that of score.py: against the best peer that was measured in the same placement.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

from contestants import BOTH, KIB, MIB, Case
from results import Result
from score import TARGETS, advantage, toughest

TITLES = {
    "lat": "put latency",
    "rate": "put rate",
    "bw": "put bandwidth",
    "get": "get latency",
    "fadd": "fetch-add latency",
}
LIBRARIES = {"ucx": "UCX", "openmpi": "Open MPI", "mpich": "MPICH", "ofi": "libfabric"}
SUBJECTS = {
    "photon-shm": "Photon and its peers on shared memory",
    "libphoton-shm": "Photon's C interface and its peers on shared memory",
    "photon-tcp": "Photon and its peers over loopback TCP",
}
MEMORIES = {"heap": "Memory that the library allocates", "user": "The program's own memory"}
# Runs differ by about this much, so a smaller difference is called level.
LEVEL = 1.05

# The chart brings its own background, so that it reads the same on a light and on a dark page.
PAPER, INK, FAINT, RULE, PEER = "#ffffff", "#1f2328", "#59636e", "#d1d9e0", "#afb8c1"
WON, EVEN, LOST = "#0969da", "#424a53", "#cf4500"
FONT = "-apple-system,'Segoe UI',Helvetica,Arial,sans-serif"
MARGIN, COLUMNS, GAP, PANEL_WIDTH = 20, 3, 26, 272
NAME_WIDTH, BAR_WIDTH, LINE = 64, 142, 16
WIDTH = 2 * MARGIN + COLUMNS * PANEL_WIDTH + (COLUMNS - 1) * GAP


@dataclass
class Panel:
    """One cell. A library that has no comparable figure has `None`."""

    case: Case
    bars: list[tuple[str, Result | None]]  # Photon's first

    def verdict(self) -> tuple[str, str]:
        """Words and a colour."""
        ours, *theirs = (result for _, result in self.bars)
        ratio = min((advantage(ours, other) for other in theirs if ours and other), default=None)
        if ratio is None:
            return "not measured", LOST
        times = max(ratio, 1 / ratio)
        if times < LEVEL:
            return "level", EVEN
        figure = f"{times:.{0 if times >= 10 else 1 if times >= 2 else 2}f}×"
        return (f"{figure} faster", WON) if ratio > 1 else (f"{figure} slower", LOST)


def panels(results: list[Result], row: str, memory: str) -> list[Panel]:
    found = []
    for ours in results:
        if (ours["contestant"], ours["memory"]) != (row, memory):
            continue
        measured = bool(ours.get("rounds_in_placement"))
        bars = [("Photon", ours if measured else None)]
        for rival in TARGETS[row][0]:
            if any(other["contestant"].split("@")[0] == rival for other in results):
                best = toughest(ours, results, (rival,)) if measured else None
                bars.append((LIBRARIES[rival.split("-")[0]], best))
        found.append(Panel((ours["test"], ours["size"]), bars))
    return found


def size_text(size: int) -> str:
    for unit, name in [(MIB, "MiB"), (KIB, "KiB")]:
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def value_text(result: Result) -> str:
    value, unit = result["median"], result["unit"]
    if unit == "ns" and value >= 1000:
        value, unit = value / 1000, "µs"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def text(x: float, y: float, words: str, colour: str = INK, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}"{style}>{escape(words)}</text>'


def draw_panel(panel: Panel, x: int, y: int) -> list[str]:
    (test, size), (verdict, colour) = panel.case, panel.verdict()
    bold = ' font-size="13" font-weight="600"'
    shapes = [
        text(x, y, f"{size_text(size)} {TITLES[test]}", INK, bold),
        text(x + PANEL_WIDTH, y, verdict, colour, bold + ' text-anchor="end"'),
        f'<path d="M{x} {y + 5.5}h{PANEL_WIDTH}" stroke="{RULE}"/>',
    ]
    measured = [result for _, result in panel.bars if result]
    for index, (name, result) in enumerate(panel.bars):
        line, left = y + 6 + (index + 1) * LINE, x + NAME_WIDTH
        ink, fill = (INK, colour) if index == 0 else (FAINT, PEER)
        shapes.append(text(x, line, name, ink))
        if result is None:
            shapes.append(text(left, line, "no figure", FAINT))
            continue
        width = max(BAR_WIDTH * min(advantage(result, other) for other in measured), 1)
        box = f'x="{left}" y="{line - 10}" width="{width:.1f}" height="12"'
        shapes.append(f'<rect {box} fill="{fill}"/>')
        shapes.append(text(left + width + 5, line, value_text(result), ink))
    return shapes


def draw(run: Result, row: str, memories: tuple[str, ...]) -> str:
    sections = [(memory, panels(run["results"], row, memory)) for memory in memories]
    colours = [panel.verdict()[1] for _, section in sections for panel in section]
    if not colours:
        raise ValueError(f"{row} did not run in {' or '.join(memories)} memory")
    won, even, lost = (colours.count(colour) for colour in (WON, EVEN, LOST))
    title = f"{SUBJECTS[row]}: {won} won, {even} level, {lost} lost"
    touched = "every cache line" if run["touch"] == "all" else "only the ends of a payload"
    legend = (
        f"A longer bar is faster. Each peer at its best; {touched} checked; "
        f"medians of {run['rounds']} interleaved rounds."
    )
    shapes = [
        text(MARGIN, 34, title, INK, ' font-size="18" font-weight="600"'),
        text(MARGIN, 54, legend, FAINT),
    ]
    y = 60
    for memory, section in sections:
        if section:
            y += 30
            shapes.append(
                text(MARGIN, y, MEMORIES[memory], INK, ' font-size="15" font-weight="600"')
            )
        for start in range(0, len(section), COLUMNS):
            y += 26
            for column, panel in enumerate(section[start : start + COLUMNS]):
                shapes += draw_panel(panel, MARGIN + column * (PANEL_WIDTH + GAP), y)
            y += 6 + LINE * len(section[0].bars)
        y += 6 * bool(section)
    height = y + MARGIN - 6
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}" font-family="{FONT}" font-size="12" role="img">',
            f"<title>{escape(title)}</title>",
            f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"'
            f' fill="{PAPER}" stroke="{RULE}"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN.json")
    parser.add_argument("--row", choices=TARGETS, default="photon-shm")
    parser.add_argument("-m", "--memory", choices=BOTH, help="draw only this kind of memory")
    args = parser.parse_args()
    try:
        run = json.loads(args.run.read_bytes())
        svg = draw(run, args.row, (args.memory,) if args.memory else BOTH)
    except (json.JSONDecodeError, KeyError, TypeError):
        sys.exit(f"chart.py: {args.run} is not the output of `run.py --json`")
    except (OSError, ValueError) as error:
        sys.exit(f"chart.py: {error}")
    sys.stdout.buffer.write(svg.encode())


if __name__ == "__main__":
    main()
