"""OME-Zarr (NGFF 0.3 to 0.5), also as bioformats2raw lays it out."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.provenance import parse_provenance
from virtstain.slides.readers.base import Level, Pixels, PixelSize, Reader
from virtstain.slides.readers.ome_xml import count_other_scenes


class ZarrReader(Reader):
    format = "OME-Zarr"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        group: Any = zarr.open_group(path, mode="r")
        if "virtstain" in group.attrs:
            self.provenance = parse_provenance(group.attrs["virtstain"], path)
        if "bioformats2raw.layout" in _metadata(group) and "multiscales" not in _metadata(group):
            group = group["0"]
            if (xml := path / "OME" / "METADATA.ome.xml").is_file():
                images = ElementTree.parse(xml).findall("{*}Image")
                self.require_one_scene(count_other_scenes(images, images[0]))
        metadata = _metadata(group)
        if "multiscales" not in metadata:
            raise SlideError(f"{path} is a Zarr store without OME multiscales. Give the folder of one image.")
        scales = metadata["multiscales"][0]
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in scales.get("axes", "tczyx")]
        self._axes = [axis["name"].lower() for axis in axes]
        self._arrays = [group[dataset["path"]] for dataset in scales["datasets"]]

        sizes = [dict(zip(self._axes, array.shape, strict=True)) for array in self._arrays]
        names = [str(channel.get("label")) for channel in metadata.get("omero", {}).get("channels", ())]
        planes = math.prod(size for axis, size in sizes[0].items() if axis not in ("c", "y", "x"))
        self.require_rgb(sizes[0].get("c", 1), self._arrays[0].dtype, planes, names)
        base = Box(0, 0, sizes[0]["x"], sizes[0]["y"])
        self.levels = [Level.below(base, size["x"], size["y"]) for size in sizes]

        steps = (step for part in (scales["datasets"][0], scales) for step in _transforms(part))
        scale = np.prod([np.ones(len(axes)), *(step["scale"] for step in steps if "scale" in step)], axis=0)
        x, y = self._axes.index("x"), self._axes.index("y")
        self.pixel_size = PixelSize.in_unit(
            float(scale[x]), float(scale[y]), axes[x].get("unit", ""), "OME-Zarr metadata"
        )

    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        wanted = dict(zip("yxc", (*box.slices, slice(None)), strict=True))
        try:
            pixels = self._arrays[level][tuple(wanted.get(axis, 0) for axis in self._axes)]
        except Exception as error:  # every codec has error types of its own
            raise self.unreadable(level, box, error) from error
        order = [axis for axis in self._axes if axis in wanted]
        return np.ascontiguousarray(pixels.transpose([order.index(axis) for axis in wanted]))

    def close(self) -> None:
        self._arrays = []


def _metadata(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _transforms(part: Any) -> Any:
    return part.get("coordinateTransformations", ())
