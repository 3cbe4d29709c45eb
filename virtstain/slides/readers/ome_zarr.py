"""OME-Zarr (NGFF 0.3 to 0.5), also as bioformats2raw lays it out."""

import math
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr

from virtstain.errors import SlideError
from virtstain.geometry import Box
from virtstain.slides.provenance import parse_provenance
from virtstain.slides.readers.base import Level, Pixels, PixelSize, Reader, is_reduction, rgb_order
from virtstain.slides.readers.ome_xml import largest_image, ome_pixel_size, scenes

_LEAST_CHUNK, _MOST_IN_SHARD = 256, 1 << 22
_XML = "OME/METADATA.ome.xml"


class ZarrReader(Reader):
    format = "OME-Zarr"
    _arrays: list[Any]

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        group: Any = zarr.open_group(path, mode="r")
        if "virtstain" in group.attrs:
            self.provenance = parse_provenance(group.attrs["virtstain"], path)
        if "bioformats2raw.layout" in _metadata(group) and not {"multiscales", "plate"} & {*_metadata(group)}:
            group = self._scan_among_series(group)
        metadata = _metadata(group)
        if "multiscales" not in metadata:
            raise SlideError(f"{path} is a Zarr store without OME multiscales. Give the folder of one image.")
        scales = metadata["multiscales"][0]
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in scales.get("axes", "tczyx")]
        self._axes = [axis["name"].lower() for axis in axes]
        names = [str(channel.get("label")) for channel in metadata.get("omero", {}).get("channels", ())]
        self._set_levels([group[dataset["path"]] for dataset in scales["datasets"]], names)
        self._order = rgb_order(names)

        steps = (step for part in (scales["datasets"][0], scales) for step in _transforms(part))
        scale = np.prod([np.ones(len(axes)), *(step["scale"] for step in steps if "scale" in step)], axis=0)
        x, y = self._axes.index("x"), self._axes.index("y")
        own = PixelSize.in_unit(
            float(scale[x]), float(scale[y]), axes[x].get("unit", ""), "OME-Zarr metadata"
        )
        self.pixel_size = own or _size_in_xml(path / group.path)

    def read(self, level: int, box: Box, shrink: int) -> Pixels:
        wanted = dict(zip("yxc", (*box.slices, slice(None)), strict=True))
        try:
            pixels = self._arrays[level][tuple(wanted.get(axis, 0) for axis in self._axes)]
        except Exception as error:  # every codec has error types of its own
            raise self.unreadable(level, box, error) from error
        order = [axis for axis in self._axes if axis in wanted]
        pixels = pixels.transpose([order.index(axis) for axis in wanted])
        if not self.is_colour:
            return pixels.repeat(3, axis=2)
        return np.ascontiguousarray(pixels[..., self._order] if self._order else pixels)

    def close(self) -> None:
        self._arrays = []

    def _scan_among_series(self, root: Any) -> Any:
        series, images = _series(self.path)
        if len(images) != len(series):
            self._require_one_folder(series)
            return root[series[0]]
        main = largest_image(images)
        self._require_one_folder([series[number] for number in scenes(images, images[main])])
        return root[series[main]]

    def _require_one_folder(self, scans: list[str]) -> None:
        if len(scans) > 1:
            raise SlideError(
                f"{self.path} holds {len(scans)} separate scans, in the folders {', '.join(scans[:20])}. "
                f"Name one, as {self.path / scans[0]}."
            )

    def _set_levels(self, arrays: list[Any], names: list[str]) -> None:
        sizes = self._sizes(arrays[0].shape)
        planes = math.prod(size for axis, size in sizes.items() if axis not in ("c", "y", "x"))
        self.require_rgb(sizes.get("c", 1), arrays[0].dtype, planes, names)
        base = last = Box(0, 0, sizes["x"], sizes["y"])
        self._arrays, self.levels = [], []
        for array in arrays:
            own = self._sizes(array.shape)
            bounds = Box(0, 0, own["x"], own["y"])
            is_alike = array.dtype == np.uint8 and own | {"x": base.width, "y": base.height} == sizes
            if not self.levels or (is_alike and is_reduction(bounds, last)):
                self._check_chunks(array, bounds, base)
                self._arrays.append(array)
                self.levels.append(Level.below(base, bounds.width, bounds.height))
                last = bounds

    def _check_chunks(self, array: Any, bounds: Box, base: Box) -> None:
        chunk, volume = self._sizes(array.chunks), math.prod(array.chunks)
        self.require_piece(volume // 3, base)
        is_tiny = chunk["x"] * chunk["y"] < min(_LEAST_CHUNK, bounds.area) or not volume
        if is_tiny or math.prod(array.shards or ()) > _MOST_IN_SHARD * volume:
            raise ValueError(f"its chunks of {chunk['x']} x {chunk['y']} px are too many")
        # Zarr fills in missing chunks without a word, and converters write the metadata before the pixels.
        if not array.fill_value and self.provenance is None and not self._has_chunks(array):
            raise SlideError(
                f"{self.path} is unfinished: {array.path} has no pixels where its metadata says. "
                "Convert or copy the slide again."
            )

    def _has_chunks(self, array: Any) -> bool:
        pattern = array.metadata.encode_chunk_key((0,) * array.ndim).replace("0", "[0-9]*")
        return any(file.is_file() for file in (self.path / array.path).glob(pattern))

    def _sizes(self, shape: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(self._axes, shape, strict=True))


def _series(store: Path) -> tuple[list[str], list[ElementTree.Element]]:
    """The folders of a bioformats2raw store's images, and their OME-XML if there is any."""
    root, xml = zarr.open_group(store, mode="r"), store / _XML
    listed = _metadata(root["OME"]).get("series") if "OME" in root else None
    folders = listed or list(takewhile(lambda name: name in root, map(str, count())))
    return folders, ElementTree.parse(xml).findall("{*}Image") if xml.is_file() else []


def _size_in_xml(image: Path) -> PixelSize | None:
    """Before 0.4, only the OME-XML in the folder above records a pixel size."""
    if not (image.parent / _XML).is_file():
        return None
    folders, images = _series(image.parent)
    is_described = len(folders) == len(images) and image.name in folders
    return ome_pixel_size(images[folders.index(image.name)]) if is_described else None


def _metadata(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _transforms(part: Any) -> Any:
    return part.get("coordinateTransformations", ())
