"""Draws the README's chart."""

from tests.benchmarks.race import OURS, PEERS

_COLOURS = dict(zip((OURS, *PEERS), ("#a4244b", "#6b7785", "#9aa5b1", "#c5ccd4"), strict=True))
_PANEL_WIDTH, _PANEL_HEIGHT, _LABELS, _BAR = 400, 130, 100, 240


def draw(sections):
    races = {title: rows for title, rows in sections.items() if rows.keys() >= _COLOURS.keys()}
    height = _PANEL_HEIGHT * -(-len(races) // 2) + 10
    shapes = ['<rect width="100%" height="100%" rx="8" fill="#fff"/>']
    for index, (title, rows) in enumerate(races.items()):
        left, top = 16 + index % 2 * _PANEL_WIDTH, 26 + index // 2 * _PANEL_HEIGHT
        shapes.append(f'<text x="{left}" y="{top}" font-weight="bold">{title} (tokens/s)</text>')
        fastest = max(rows[name]["median"] for name in _COLOURS)
        for row, (name, colour) in enumerate(_COLOURS.items()):
            rate, y = rows[name]["median"], top + 12 + 22 * row
            width = round(_BAR * rate / fastest)
            shapes += [
                f'<text x="{left}" y="{y + 13}">{name}</text>',
                f'<rect x="{left + _LABELS}" y="{y}" width="{width}" height="17" fill="{colour}"/>',
                f'<text x="{left + _LABELS + width + 6}" y="{y + 13}">{rate:.0f}</text>',
            ]
    size = f'viewBox="0 0 {2 * _PANEL_WIDTH + 16} {height}" font-family="sans-serif" font-size="13" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
