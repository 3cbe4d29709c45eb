"""The OME-XML that describes a pyramid."""

from xml.etree.ElementTree import Element, SubElement, tostring

from virtstain.slides.writers.container import Canvas

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
CHANNELS = {1: {"Marker probability": "FFFFFF"}, 3: {"Red": "FF0000", "Green": "00FF00", "Blue": "0000FF"}}
"""Their names and colours, by their number."""


def ome_xml(canvas: Canvas, in_tiff: bool) -> bytes:
    """In RGB, a TIFF interleaves one channel of three samples, and a Zarr store has three channels."""
    record = canvas.provenance
    namespaces = {
        "xmlns": _SCHEMA,
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:schemaLocation": f"{_SCHEMA} {_SCHEMA}/ome.xsd",
    }
    root = Element("OME", namespaces, Creator=record.software)
    image = SubElement(root, "Image", ID="Image:0", Name=record.name)
    SubElement(image, "Description").text = canvas.description
    pixels = SubElement(
        image, "Pixels", ID="Pixels:0", DimensionOrder="XYCZT", Type="uint8", BigEndian="false"
    )
    for axis, size in zip("XYCZT", (canvas.width, canvas.height, canvas.channels, 1, 1), strict=True):
        pixels.set(f"Size{axis}", str(size))
    for axis in "XY":
        pixels.set(f"PhysicalSize{axis}", repr(record.mpp))
        pixels.set(f"PhysicalSize{axis}Unit", "µm")
    if in_tiff and canvas.channels == 3:
        pixels.set("Interleaved", "true")
        SubElement(pixels, "Channel", ID="Channel:0:0", SamplesPerPixel="3")
    else:
        for index, (name, rgb) in enumerate(CHANNELS[canvas.channels].items()):
            colour = str(int.from_bytes(bytes.fromhex(rgb + "FF"), signed=True))
            SubElement(
                pixels, "Channel", ID=f"Channel:0:{index}", Name=name, SamplesPerPixel="1", Color=colour
            )
    if in_tiff:
        SubElement(pixels, "TiffData", IFD="0", PlaneCount="1")
    else:
        SubElement(pixels, "MetadataOnly")
    # Raw UTF-8: Bio-Formats cannot parse numeric character references.
    return b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root, "utf-8")
