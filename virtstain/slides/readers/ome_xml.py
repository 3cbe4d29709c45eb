"""What OME-XML says of a file's images."""

import math
import re
from xml.etree.ElementTree import Element

from virtstain.slides.readers.base import PixelSize

_MAX_PLANES = 10**6


def ome_pixel_size(image: Element) -> PixelSize | None:
    pixels, sizes = _pixels(image), []
    for axis in "X", "Y" if pixels.get("PhysicalSizeY") else "X":
        try:
            size = float(pixels.get(f"PhysicalSize{axis}", ""))
        except ValueError:
            return None
        unit = pixels.get(f"PhysicalSize{axis}Unit", pixels.get("PhysicalSizeXUnit", "µm"))
        sizes.append(PixelSize.in_unit(size, size, unit, "OME-XML"))
    x, y = sizes
    return x and y and PixelSize(x.x, y.y, x.origin)


def require_few_planes(images: list[Element]) -> None:
    """tifffile makes a list of all the planes that the XML claims."""
    for pixels in map(_pixels, images):
        claims = [math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "CZT")]
        for data in pixels.iterfind("{*}TiffData"):
            claims += (int(data.get(name, 0)) for name in ("PlaneCount", "NumPlanes"))
        if max(claims) > _MAX_PLANES:
            raise ValueError(f"it claims {max(claims):,} planes")


def largest_image(images: list[Element]) -> int:
    """Labels and overviews are images too, and may come first."""
    return max(range(len(images)), key=lambda index: math.prod(ome_size(images[index])))


def scenes(images: list[Element], main: Element) -> list[int]:
    """The numbers of the scans, as against labels, overviews and the levels of a flattened pyramid."""
    (width, height), scale = ome_size(main), ome_pixel_size(main)

    def is_scene(image: Element) -> bool:
        (w, h), own = ome_size(image), ome_pixel_size(image)
        if re.search("label|macro|thumb|overview|preview", image.get("Name", ""), re.IGNORECASE):
            return False
        if w < 0.6 * width and abs(w * height - h * width) <= 2 * max(width, height):
            return False
        return own is not None and own.x < 1.5 * scale.x if scale else w * h > width * height / 10

    return [number for number, image in enumerate(images) if image is main or is_scene(image)]


def _pixels(image: Element) -> Element:
    if (pixels := image.find("{*}Pixels")) is None:
        raise ValueError("an OME image has no Pixels")
    return pixels


def ome_size(image: Element) -> tuple[int, int]:
    return int(_pixels(image).attrib["SizeX"]), int(_pixels(image).attrib["SizeY"])
