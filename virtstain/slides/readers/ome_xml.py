"""What OME-XML says of a file's images."""

import re
from xml.etree.ElementTree import Element

from virtstain.slides.readers.base import PixelSize


def ome_pixel_size(image: Element) -> PixelSize | None:
    pixels = next(image.iterfind("{*}Pixels"))
    if not (x := pixels.get("PhysicalSizeX")):
        return None
    y, unit = pixels.get("PhysicalSizeY", x), pixels.get("PhysicalSizeXUnit", "µm")
    return PixelSize.in_unit(float(x), float(y), unit, "OME-XML")


def count_other_scenes(images: list[Element], main: Element) -> int:
    """Scans of other areas, as against labels, overviews and the levels of a flattened pyramid."""

    def size(image: Element) -> tuple[int, int]:
        pixels = next(image.iterfind("{*}Pixels"))
        return int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])

    (width, height), scale = size(main), ome_pixel_size(main)

    def is_scene(image: Element) -> bool:
        (w, h), own = size(image), ome_pixel_size(image)
        if re.search("label|macro|thumb|overview|preview", image.get("Name", ""), re.IGNORECASE):
            return False
        if w < 0.6 * width and abs(w * height - h * width) <= 2 * max(width, height):
            return False
        return own is not None and own.x < 1.5 * scale.x if scale else w * h > width * height / 10

    return sum(is_scene(image) for image in images if image is not main)
