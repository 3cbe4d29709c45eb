"""Slides and models to measure with."""

from pathlib import Path

import cv2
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


def dense_slide(folder: Path, side: int, scale: int) -> Path:
    """An Aperio-like slide of YCbCr JPEG tiles, `scale` times finer than the model, with levels 1, 4 and 16.

    `side` is in the model's pixels. A patch of tissue is encoded once and repeated, so any size is quick.
    """
    path, mpp = folder / f"{side}-{scale}.svs", MODEL_MPP / scale
    patch = virtstain.Specimen(mpp=mpp, dense=True).render(Box(0, 0, _PERIOD, _PERIOD))
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for step in (1, 4, 16):
            level = cv2.resize(patch, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
            tiles = {
                (box.x, box.y): simplejpeg.encode_jpeg(level[box.slices].copy(), 80, colorsubsampling="420")
                for box in Box.of_shape(level.shape).split(_TILE)
            }
            bounds = Box(0, 0, side * scale // step, side * scale // step)
            writer.write(
                (tiles[box.x % len(level), box.y % len(level)] for box in bounds.split(_TILE)),
                shape=(*bounds.shape, 3),
                dtype="uint8",
                tile=(_TILE, _TILE),
                compression="jpeg",
                description=f"Aperio layout\n|MPP = {mpp}",
                metadata=None,
            )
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
