"""Small pictures with captions, side by side."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, ImageOps

from virtstain.slides.readers.base import Pixels

_SIDE, _GAP, _LINE, _SETS_A_ROW = 256, 6, 24, 2


def draw_contact_sheet(cells: Iterable[tuple[Pixels, str]], per_set: int) -> Pixels:
    """Every `per_set` cells belong together. Only one is held at its full size."""
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)  # Pillow's own has no accents
    drawn = []
    for pixels, caption in cells:
        cell = Image.new("RGB", (_SIDE, _LINE + _SIDE), "white")
        ImageDraw.Draw(cell).text((0, 4), caption[:60], "black", font)
        cell.paste(ImageOps.contain(Image.fromarray(pixels), (_SIDE, _SIDE)), (0, _LINE))
        drawn.append(cell)
    set_width, row_height = per_set * (_SIDE + _GAP) + 4 * _GAP, _LINE + _SIDE + _GAP
    rows = math.ceil(len(drawn) / per_set / _SETS_A_ROW)
    page = Image.new("RGB", (_SETS_A_ROW * set_width - 3 * _GAP, rows * row_height), "white")
    for index, cell in enumerate(drawn):
        number, place = divmod(index, per_set)
        row, column = divmod(number, _SETS_A_ROW)
        page.paste(cell, (_GAP + column * set_width + place * (_SIDE + _GAP), row * row_height))
    return np.asarray(page)
