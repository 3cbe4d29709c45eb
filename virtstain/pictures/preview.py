"""The picture that sums up a run: source, mask and result, under a warning."""

import textwrap

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from virtstain.slides.readers.base import Pixels

SIDE = 640
_GAP, _LINE, _LEAST_WIDTH = 12, 26, 300
_SKIPPED = (70, 150, 110)


def draw_preview(
    source: Pixels, stained_cells: Pixels, result: Pixels, unfamiliarity: Pixels | None, heading: str
) -> Pixels:
    """The arrays cover the same area, at any scales."""
    scale = SIDE / max(source.shape[:2])
    size = [max(round(side * scale), 1) for side in source.shape[1::-1]]

    def fitted(picture: Pixels) -> Pixels:
        return np.asarray(cv2.resize(picture, size, interpolation=cv2.INTER_AREA))

    small = fitted(source)
    stained = cv2.resize(stained_cells, size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
    masked = np.where(stained[..., None], small, small // 2 + np.array(_SKIPPED, np.uint8) // 2)
    panels = {"Source": small, "Mask (green is skipped)": masked, "Virtual stain": fitted(result)}
    if unfamiliarity is not None:
        panels["Doubtful tissue (in colour)"] = fitted(unfamiliarity)

    column = max(size[0], _LEAST_WIDTH) + _GAP
    lines = textwrap.wrap(heading, 3 * column // 10, max_lines=4)
    banner = _LINE * len(lines) + _GAP
    page = Image.new("RGB", (len(panels) * column + _GAP, banner + _LINE + size[1] + 2 * _GAP), "#e4e4e4")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(18)
    pen.rectangle((0, 0, page.width, banner), fill="#8a1c1c")
    for number, line in enumerate(lines):
        pen.text((_GAP, _GAP // 2 + _LINE * number), line, "white", font)
    for number, (title, picture) in enumerate(panels.items()):
        pen.text((_GAP + number * column, banner + _GAP // 2), title, "black", font)
        page.paste(Image.fromarray(picture), (_GAP + number * column, banner + _LINE + _GAP))
    return np.asarray(page)
