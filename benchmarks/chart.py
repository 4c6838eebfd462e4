"""The drains as an SVG bar chart: each system's median with its faster kind of handler."""

import statistics
from xml.sax.saxutils import escape

from benchmarks.figures import rounded
from benchmarks.results import Results
from benchmarks.systems import System

_WIDTH, _LABELS, _LONGEST_BAR, _TOP, _ROW = 720, 140, 500, 48, 24


def drain_chart(results: Results) -> str:
    rates: dict[System, float] = {}
    for metric, by_system in results.samples.items():
        if metric.name in ("drain-async", "drain-def"):
            for system, values in by_system.items():
                rates[system] = max(rates.get(system, 0), statistics.median(values))
    height = _TOP + _ROW * len(rates) + 12
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        f'width="{_WIDTH}" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        '<text x="16" y="28" font-weight="600">No-op jobs a second, by one worker process</text>',
    ]
    for row, system in enumerate(sorted(rates, key=rates.__getitem__, reverse=True)):
        y, length = _TOP + _ROW * row, max(_LONGEST_BAR * rates[system] / max(rates.values()), 1)
        title, colour = escape(system.title), "#9ca3af" if system.is_peer else "#4f46e5"
        lines += [
            f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{title}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length:.1f}" height="17" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6:.1f}" y="{y + 13}">{rounded(rates[system])}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
