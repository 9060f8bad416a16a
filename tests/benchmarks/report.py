"""Benchmark rows as Markdown tables and as a chart."""

import asyncio
import importlib
import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def measure(name):
    async def collect():
        module = importlib.import_module(f"tests.benchmarks.bench_{name}")
        return [row async for row in module.rows()]

    return asyncio.run(collect())


def amount(value, unit):
    if value is None:
        return ""
    if unit == "s":
        scale, unit = next(
            (s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if value >= s or u == "µs"
        )
        value /= scale
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def table(rows):
    lines = ["| Work | Ours | Peer | Peer's | Ratio | Target |", "|---|--:|---|--:|--:|--:|"]
    for row in rows:
        ratio = row.theirs and row.theirs / row.ours
        target = row.target and f"{row.target:g}×" + ("" if ratio >= row.target else ", missed")
        cells = (row.work, amount(row.ours, row.unit), row.peer, amount(row.theirs, row.unit))
        cells += (ratio and f"{ratio:.1f}×", target)
        lines.append(f"| {' | '.join(cell or '' for cell in cells)} |")
    return "\n".join(lines)


def write(results):
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, rows in results.items():
        head, found, rest = text.partition(f"<!-- {name} -->\n")
        assert found, f"{page} has no place for {name}"
        tail = re.sub(r"\A(\|.*\n)*", "", rest)
        text = f"{head}<!-- {name} -->\n{table(rows)}\n{tail}"
    page.write_text(text)
    (DOCS / "performance.svg").write_text(chart(text))


def chart(page):
    """Draw the page's rows whose target is a speed-up, on a logarithmic axis."""
    found = re.findall(r"^\| (.*?) \|.*\| ([\d.]+)× \| ([\d.]+)×.* \|$", page, re.MULTILINE)
    found = [row for row in found if float(row[2]) > 1]
    height = 20 * len(found) + 50

    def x(ratio):
        return round(400 + 190 * math.log10(max(float(ratio), 1)))

    shapes = [f'<rect width="920" height="{height}" fill="#fff"/>']
    for ratio in (1, 2, 5, 10, 20, 50, 100):
        shapes.append(f'<path d="M{x(ratio)} 10V{height - 36}" stroke="#ddd"/>')
        shapes.append(
            f'<text x="{x(ratio)}" y="{height - 22}" text-anchor="middle">{ratio}×</text>'
        )
    for index, (work, ratio, target) in enumerate(found):
        y, colour = 20 * index + 14, "#2a6fb0" if float(ratio) >= float(target) else "#c2571a"
        shapes += [
            f'<text x="390" y="{y + 11}" text-anchor="end">{escape(work.replace("`", ""))}</text>',
            f'<path d="M{x(1)} {y + 7}H{x(ratio)}" stroke="{colour}" stroke-width="12"/>',
            f'<path d="M{x(target)} {y - 1}v16" stroke="#111" stroke-width="2"/>',
            f'<text x="{max(x(ratio), x(target)) + 6}" y="{y + 11}">{ratio}×</text>',
        ]
    legend = "The peer's cost over ours. A black mark is the target."
    shapes.append(f'<text x="400" y="{height - 5}">{legend}</text>')
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 920 {height}" {style}>'
    return "\n".join([head, *shapes, "</svg>\n"])
