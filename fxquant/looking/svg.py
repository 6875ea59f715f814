"""Writes boxes as one SVG element, with no script, style sheet or link. All text is escaped here."""

import math
import unicodedata
from html import escape

from fxquant.graph.redaction import without_folders
from fxquant.looking.boxes import Box, Row
from fxquant.looking.folding import Block
from fxquant.looking.layout import Edge, Layout, Rectangle, Size, columns, lay_out

_FONT = 'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="11"'
_CHARACTER_WIDTH = 6.7
"""In a monospace font the width of a text is known without measuring it."""
_ROW_HEIGHT = 16
_PADDING = 6
_MARGIN = 20
_LONGEST_TEXT = 36
"""A longer text loses its middle, and is whole in the tooltip."""
_INK, _GREY, _BLUE = "#1a1a1a", "#5f6368", "#0072b2"
_HIGHLIGHT = "#c51b8a"
_NOISE = "#f08a24"
_FRAMES = {
    "ops": f'rx="2" fill="white" stroke="{_GREY}"',
    "quantizer": f'rx="8" fill="#e1f0fa" stroke="{_BLUE}"',
    "end": 'rx="8" fill="#e8e8e8"',
}


def svg_of(boxes: list[Box], blocks: list[Block]) -> str:
    inside = {index: block.names[0] for block in blocks for index in block.boxes}
    texts = [[_texts(box, row, inside.get(index, "")) for row in box.rows] for index, box in enumerate(boxes)]
    titles = [_title(block) for block in blocks]
    sizes = [_size([" ".join(filter(None, pair)) for pair in rows]) for rows in texts]
    layout = lay_out(boxes, sizes, blocks, [_size([title]) for title in titles])
    most_noise = max((row.noise or 0 for box in boxes for row in box.rows), default=0)
    frames = [_block(title, place) for title, place in zip(titles, layout.blocks, strict=True)]
    fronts = [_box(*each, most_noise) for each in zip(boxes, texts, layout.boxes, strict=True)]

    parts = []
    left, height = float(_MARGIN), 0.0
    found = columns(layout)
    for number, column in enumerate(found, 1):
        parts.append(_column(column, left, _inside(column, layout, frames, fronts)))
        bottom = _MARGIN + column.bottom - column.top
        own = [place for place in layout.boxes if column.top <= place.top < column.bottom]
        first, last = min(own, key=lambda place: place.top), max(own, key=lambda place: place.bottom)
        shift = left - column.left
        if number > 1:
            parts.append(_note(shift + first.middle, _MARGIN - _PADDING, f"from column {number - 1}", "middle"))
        if number < len(found):
            parts.append(_note(shift + last.middle, bottom + 2 * _PADDING, f"to column {number + 1}", "middle"))
        left += column.right - column.left + _MARGIN
        height = max(height, bottom + _MARGIN)
    for line in _legend(boxes, blocks):
        parts.append(_note(_MARGIN, height + _PADDING, line, "start"))
        left = max(left, _size([line])[0] + 2 * _MARGIN)
        height += _ROW_HEIGHT
    width, height = math.ceil(left), math.ceil(height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'{_FONT}>\n<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _texts(box: Box, row: Row, block_name: str) -> tuple[str, str]:
    """A row's name, and what follows it in grey."""
    if box.style == "quantizer":
        return "", _short(row.what)
    name = row.names[0].removeprefix(f"{block_name}.")
    if box.style == "end":
        return _short(name), "" if row.shape is None else str(list(row.shape))
    what = "" if name == row.what else _short(row.what)
    return _short(name), what if row.noise is None else f"{what} {row.noise:.0%}"


def _title(block: Block) -> str:
    times = f"{len(block.names)} \N{MULTIPLICATION SIGN}"
    if not block.are_equal:
        times += " similar"
    first, last = block.names[0], block.names[-1]
    if first == last:
        return times
    parent = first.rpartition(".")[0]
    return f"{times} {_short(first)} to {_short(last.removeprefix(parent + '.'))}"


def _legend(boxes: list[Box], blocks: list[Block]) -> list[str]:
    lines = []
    if not all(block.are_equal for block in blocks):
        lines.append("Similar blocks differ in sizes or in outer edges.")
    if any(row.noise is not None for box in boxes for row in box.rows):
        lines.append("Orange: the layer's share of the noise in the outputs.")
        if blocks:
            lines.append("A folded layer shows its worst repeat.")
    return lines


def _printable(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in without_folders(text))


def _short(text: str) -> str:
    text = _printable(text)
    if len(text) <= _LONGEST_TEXT:
        return text
    head = _LONGEST_TEXT // 3
    return text[:head] + "\N{HORIZONTAL ELLIPSIS}" + text[head + 1 - _LONGEST_TEXT :]


def _size(lines: list[str]) -> Size:
    longest = max(sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in line) for line in lines)
    return longest * _CHARACTER_WIDTH + 2 * _PADDING, len(lines) * _ROW_HEIGHT


def _rectangle(place: Rectangle, look: str) -> str:
    size = f'width="{place.right - place.left:.1f}" height="{place.bottom - place.top:.1f}"'
    return f'<rect x="{place.left:.1f}" y="{place.top:.1f}" {size} {look}/>'


def _note(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{_GREY}" text-anchor="{anchor}">{escape(text)}</text>'


def _block(title: str, place: Rectangle) -> tuple[str, str]:
    """The frame, which lies behind the edges, and the title, which lies before them."""
    frame = _rectangle(place, f'class="block" rx="6" fill="#f5f5f0" stroke="{_GREY}" stroke-dasharray="4 3"')
    position = f'x="{place.left + _PADDING:.1f}" y="{place.top + _ROW_HEIGHT:.1f}"'
    halo = 'stroke="#f5f5f0" stroke-width="4" paint-order="stroke"'
    return frame, f'<text {position} fill="{_INK}" font-weight="bold" {halo}>{escape(title)}</text>'


def _box(box: Box, texts: list[tuple[str, str]], place: Rectangle, most_noise: float) -> str:
    parts = [_rectangle(place, _FRAMES[box.style])]
    for index, (row, (name, what)) in enumerate(zip(box.rows, texts, strict=True)):
        top = place.top + index * _ROW_HEIGHT
        line = Rectangle(place.left, top, place.right, top + _ROW_HEIGHT)
        tip = ", ".join(row.names) + f": {row.what}" + ("" if row.shape is None else f" {list(row.shape)}")
        parts.append(f"<g><title>{escape(_printable(tip))}</title>")
        if row.noise:
            parts.append(_rectangle(line, f'class="noise" fill="{_NOISE}" opacity="{row.noise / most_noise:.2f}"'))
        if row.is_highlighted:
            look = f'class="highlight" fill="{_HIGHLIGHT}" fill-opacity="0.1" stroke="{_HIGHLIGHT}" stroke-width="2"'
            parts.append(_rectangle(line, look))
        colour = _BLUE if box.style == "quantizer" else _INK if row.noise else _GREY
        position = f'x="{place.left + _PADDING:.1f}" y="{top + 0.75 * _ROW_HEIGHT:.1f}"'
        parts.append(f'<text {position} fill="{_INK}">{escape(name)} <tspan fill="{colour}">{escape(what)}</tspan>')
        parts.append("</text></g>")
    return f'<g class="{box.style}">{"".join(parts)}</g>'


def _edge(edge: Edge) -> str:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in edge.points)
    path = f'<path class="edge" d="M{start}C{" ".join(rest)}" fill="none" stroke="{_GREY}"/>'
    if edge.tip is None:
        return path
    (x, y), (tip_x, tip_y) = edge.points[-1], edge.tip
    across, down = (tip_y - y) / 2, (x - tip_x) / 2
    corners = f"{tip_x:.1f},{tip_y:.1f} {x + across:.1f},{y + down:.1f} {x - across:.1f},{y - down:.1f}"
    return f'{path}<polygon points="{corners}" fill="{_GREY}"/>'


def _inside(column: Rectangle, layout: Layout, frames: list[tuple[str, str]], fronts: list[str]) -> list[str]:
    """What lies in a column, from back to front."""

    def holds(place: Rectangle) -> bool:
        return column.top <= place.top < column.bottom

    def passes(edge: Edge) -> bool:
        return edge.points[0][1] < column.bottom and (edge.tip or edge.points[-1])[1] > column.top

    own_frames = [frame for frame, place in zip(frames, layout.blocks, strict=True) if holds(place)]
    return [
        *(frame for frame, _ in own_frames),
        *map(_edge, filter(passes, layout.edges)),
        *(title for _, title in own_frames),
        *(front for front, place in zip(fronts, layout.boxes, strict=True) if holds(place)),
    ]


def _column(column: Rectangle, left: float, parts: list[str]) -> str:
    """An inner SVG clips the edges that go on in another column. Its slack keeps the outermost strokes whole."""
    slack = 2
    width, height = column.right - column.left + 2 * slack, column.bottom - column.top + 2 * slack
    place = f'x="{left - slack:.1f}" y="{_MARGIN - slack}" width="{width:.1f}" height="{height:.1f}"'
    view = f"{column.left - slack:.1f} {column.top - slack:.1f} {width:.1f} {height:.1f}"
    return f'<svg {place} viewBox="{view}">\n' + "\n".join(parts) + "\n</svg>"
