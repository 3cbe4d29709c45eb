"""PNG, for small images: it is assembled in memory."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from virtstain.files import sync
from virtstain.slides.readers.base import Pixels
from virtstain.slides.writers.container import TILE, Container, Index, Tile

MAX_PIXELS = 1 << 27


class PngContainer(Container):
    def encode(self, pixels: Pixels) -> bytes:
        return pixels.tobytes()

    def finish(self, index: Index) -> Path:
        canvas = self.canvas
        mode = "L" if canvas.channels == 1 else "RGB"
        image = Image.new(mode, (canvas.width, canvas.height), canvas.glass)
        for row, column in np.argwhere(index[0][..., 1] > 0).tolist():
            tile = Tile(0, column, row)
            data = self.get(tile, *index[0][row, column].tolist())
            image.paste(Image.frombytes(mode, (TILE, TILE), data), (tile.box.x, tile.box.y))
        text = PngInfo()
        text.add_text("Title", canvas.provenance.name)
        text.add_text("Description", canvas.description)
        path, dpi = self.folder / "image", 25400 / canvas.provenance.mpp
        image.save(path, "PNG", pnginfo=text, dpi=(dpi, dpi), compress_level=1)
        sync(path)
        return path
