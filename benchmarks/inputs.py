"""Slides and models to measure with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import simplejpeg
import tifffile
import torch

import virtstain
from virtstain import Box
from virtstain.modelstore.model import save_model, serialise
from virtstain.nets.architecture import Architecture
from virtstain.nets.generator import Generator

MODEL_MPP = 1.05
_TILE, _PERIOD = 256, 4096


@dataclass(frozen=True)
class Codec:
    encode: Callable[[np.ndarray], bytes]
    decode: Callable[[bytes], np.ndarray]
    tiff: str | int = "jpeg"


JPEG = Codec(partial(simplejpeg.encode_jpeg, quality=80, colorsubsampling="420"), simplejpeg.decode_jpeg)
JPEG_2000 = Codec(
    partial(imagecodecs.jpeg2k_encode, level=36, codecformat="j2k"),
    imagecodecs.jpeg2k_decode,
    tifffile.COMPRESSION.APERIO_JP2000_RGB,
)
PNG = Codec(partial(imagecodecs.png_encode, level=1), imagecodecs.png_decode)


@cache
def patch(mpp: float) -> np.ndarray:
    return virtstain.Specimen(mpp=mpp, dense=True).render(Box(0, 0, _PERIOD, _PERIOD))


def scan(
    folder: Path,
    side: int,
    scale: float = 1,
    codec: Codec = JPEG,
    steps: tuple[int, ...] = (1, 4, 16),
    sparse: bool = False,
) -> Path:
    """An Aperio-like slide, `scale` times finer than the model, with a level for each of `steps`.

    `side` is in the model's pixels. A patch of tissue is encoded once and repeated, so any size is quick.
    A `sparse` slide has two needle cores on a tenth of its area.
    """
    path, mpp = folder / f"{side}-{scale}-{codec.tiff}-{len(steps)}-{sparse}.svs", MODEL_MPP / scale
    glass = np.full((_TILE, _TILE, 3), 246, np.uint8)
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for step in steps:
            level = cv2.resize(patch(mpp), None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            bounds = Box(0, 0, *[int(side * scale) // step] * 2)

            @cache
            def encoded(box: Box | None, level: np.ndarray = level) -> bytes:
                return codec.encode(glass if box is None else level[box.slices].copy())

            def tile(box: Box, level: np.ndarray = level, length: int = bounds.width) -> bytes:
                own = Box(box.x % len(level), box.y % len(level), _TILE, _TILE)
                if not sparse or (inside := _in_cores(box, length)).all():
                    return encoded(own)
                if inside.any():
                    return codec.encode(np.where(inside[..., None], level[own.slices], glass))
                return encoded(None)

            writer.write(
                map(tile, bounds.split(_TILE)),
                shape=(*bounds.shape, 3),
                dtype="uint8",
                tile=(_TILE, _TILE),
                compression=codec.tiff,
                description=f"Aperio layout\n|MPP = {mpp}",
                metadata=None,
            )
    return path


def _in_cores(tile: Box, length: int) -> np.ndarray:
    y, x = ((np.arange(start, start + _TILE) / length).astype(np.float32) for start in (tile.y, tile.x))
    across = y[:, None] - 0.3 * x - 0.05 * np.sin(7 * x)
    return (abs(abs(across - 0.35) - 0.2) < 0.03) & (abs(x - 0.5) < 0.42)


def plain_image(folder: Path, side: int, codec: Codec) -> Path:
    """At the model's pixel size, which it does not record."""
    path, repeats = folder / f"{side}.{'png' if codec is PNG else 'jpg'}", -(-side // _PERIOD)
    path.write_bytes(codec.encode(np.tile(patch(MODEL_MPP), (repeats, repeats, 1))[:side, :side].copy()))
    return path


def random_model(folder: Path, architecture: Architecture) -> Path:
    """Speed does not depend on the weights' values."""
    torch.manual_seed(0)
    weights, sha256 = serialise(Generator(architecture))
    statistics = "local" if architecture.norm == "instance" else "model"
    changes = {
        "architecture": architecture,
        "statistics": statistics,
        "weights_sha256": sha256,
        "familiarity": None,
    }
    save_model(folder, virtstain.load_model("he-ck7").card.model_copy(update=changes), weights)
    return folder
