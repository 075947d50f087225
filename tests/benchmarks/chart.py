"""Draws the README's chart: a column for each weight format, and a panel for each workload."""

from html import escape

from tests.benchmarks import distance, speeds
from tests.benchmarks.race import LLAMA_CPP, OURS

WORKLOADS = (speeds.CHAT, speeds.PROMPT, speeds.STREAMS.format(16))

_COLUMN, _LABELS, _BAR, _LINE = 430, 200, 170, 22


def can_draw(sections, headings):
    return all(f"{heading}: {title}" in sections for heading in headings for title in (distance.TITLE, *WORKLOADS))


def draw(sections, headings):
    columns = [list(_lines(sections, heading)) for heading in headings]
    shapes = ['<rect width="100%" height="100%" rx="8" fill="#fff"/>']
    for column, lines in enumerate(columns):
        for row, line in enumerate(lines):
            if line:
                shapes.append(f'<g transform="translate({16 + column * _COLUMN} {28 + row * _LINE})">{line}</g>')
    box = f"0 0 {len(columns) * _COLUMN + 16} {max(map(len, columns)) * _LINE + 24}"
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" {style}>', *shapes, "</svg>\n"])


def _lines(sections, heading):
    yield f'<text font-weight="bold" font-size="15">{escape(heading)}</text>'
    quality = sections[f"{heading}: {distance.TITLE}"]
    for name in OURS, LLAMA_CPP:
        size, divergence = (quality[f"{name}: {label}"]["median"] for label in ("size", "KL divergence"))
        yield f"<text>{name}: {size:,.0f} MB, KL divergence from float32 {divergence:.2g}</text>"
    for title in WORKLOADS:
        yield ""
        yield f'<text font-weight="bold">{title.capitalize()} (tokens/s)</text>'
        rows = sections[f"{heading}: {title}"].items()
        rates = {name: row["median"] for name, row in rows if row.get("unit") == "tokens/s"}
        for name in sorted(rates, key=rates.get, reverse=True):
            width = round(_BAR * rates[name] / max(rates.values()))
            colour = "#a4244b" if name.startswith(OURS) else "#8793a0"
            yield (
                f'<text>{escape(name)}</text><rect x="{_LABELS}" y="-13" width="{width}" height="17" fill="{colour}"/>'
                f'<text x="{_LABELS + width + 6}">{rates[name]:.0f}</text>'
            )
