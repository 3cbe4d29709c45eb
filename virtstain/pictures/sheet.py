"""Rows of small pictures, each row under its name."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from virtstain.slides.readers.base import Pixels

_SIDE, _COLUMNS, _GAP, _LINE = 256, 6, 6, 26


def draw_sheet(rows: Mapping[str, Sequence[Pixels]], heading: str) -> Pixels:
    """Shows the same few places of every row that is not empty."""
    rows = {name: images for name, images in rows.items() if images}
    count = min(map(len, rows.values()))
    chosen = np.linspace(0, count - 1, min(count, _COLUMNS)).round().astype(int)
    size = max(len(chosen), 2) * (_SIDE + _GAP) + _GAP, _LINE + len(rows) * (_LINE + _SIDE) + _GAP
    page = Image.new("RGB", size, "#e4e4e4")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    pen.text((_GAP, _GAP), heading, "#8a1c1c", font)
    for row, (name, images) in enumerate(rows.items()):
        top = _LINE + row * (_LINE + _SIDE)
        pen.text((_GAP, top + _GAP), name, "black", font)
        for column, index in enumerate(chosen):
            picture = Image.fromarray(images[index]).resize((_SIDE, _SIDE))
            page.paste(picture, (_GAP + column * (_SIDE + _GAP), top + _LINE))
    return np.asarray(page)
