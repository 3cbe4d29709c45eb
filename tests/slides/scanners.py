"""Small slides in scanners' and converters' layouts, made from their published descriptions."""

import json
import struct

import numpy as np
import simplejpeg
import tifffile
import zarr

from virtstain import Box

TILE = 64


def halved(pixels, times=1):
    return np.ascontiguousarray(pixels[:: 2**times, :: 2**times])


def _tiles(pixels):
    padded = np.pad(pixels, ((0, TILE), (0, TILE), (0, 0)), "edge")
    for box in Box.of_shape(pixels.shape).align(TILE).split(TILE):
        yield box, np.ascontiguousarray(padded[box.slices])


def _element(tag, kind, value):
    head = struct.pack("<HH2s", tag >> 16, tag & 0xFFFF, kind.encode())
    if kind == "SQ":
        value = struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value
    elif kind in ("US", "UL"):
        value = struct.pack("<H" if kind == "US" else "<I", value)
    elif kind != "OB":
        value = value.encode() + (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
    return head + struct.pack("<2xI" if kind in ("SQ", "OB") else "<H", len(value)) + value


def write_dicom(path, pixels, mpp, number, flavour="VOLUME"):
    """One instance of a whole-slide series, with uncompressed frames."""
    whole_slide, frames = "1.2.840.10008.5.1.4.1.1.77.1.6", [tile.tobytes() for _, tile in _tiles(pixels)]
    meta = _element(0x00020002, "UI", whole_slide) + _element(0x00020010, "UI", "1.2.840.10008.1.2.1")
    spacing = _element(0x00280030, "DS", f"{mpp / 1000:g}\\{mpp / 1000:g}")
    elements = [
        (0x00080008, "CS", f"ORIGINAL\\PRIMARY\\{flavour}\\NONE"),
        (0x00080016, "UI", whole_slide),
        (0x00080018, "UI", f"2.25.{number + 10}"),
        (0x0020000E, "UI", "2.25.1"),
        (0x00209311, "CS", "TILED_FULL"),
        (0x00280002, "US", 3),
        (0x00280004, "CS", "RGB"),
        (0x00280006, "US", 0),
        (0x00280008, "IS", str(len(frames))),
        *((0x00280010 + axis, "US", TILE) for axis in (0, 1)),
        *((0x00280100 + index, "US", value) for index, value in enumerate((8, 8, 7, 0))),
        (0x00480006, "UL", pixels.shape[1]),
        (0x00480007, "UL", pixels.shape[0]),
        (0x52009229, "SQ", _element(0x00289110, "SQ", spacing)),
        (0x7FE00010, "OB", b"".join(frames)),
    ]
    head = bytes(128) + b"DICM" + _element(0x00020000, "UL", len(meta)) + meta
    path.write_bytes(head + b"".join(_element(*element) for element in elements))
    return path


def write_mirax(path, pixels, corner, kind="BRIGHTFIELD"):
    """One level of 16 x 16 tiles, scanned only from `corner`, which is a tile's."""
    folder, data, entries = path.with_suffix(""), b"", []
    folder.mkdir()
    for box, tile in _tiles(pixels):
        jpeg = simplejpeg.encode_jpeg(tile, 98)
        place = box.shift(*corner).cells(TILE)
        entries.append(struct.pack("<4i", place.y * 16 + place.x, len(data), len(jpeg), 0))
        data += jpeg
    # The roots, the level's list, and its empty first page.
    pointers = struct.pack("<7i", 14, 0, 18, 0, 26, len(entries), 0)
    (folder / "Index.dat").write_bytes(b"01.02A" + pointers + b"".join(entries))
    (folder / "Data.dat").write_bytes(data)
    settings = f"""[GENERAL] SLIDE_ID=A SLIDE_VERSION=1.9 SLIDE_TYPE=SLIDE_TYPE_{kind} IMAGENUMBER_X=16
        IMAGENUMBER_Y=16 OBJECTIVE_MAGNIFICATION=10 [DATAFILE] FILE_COUNT=1 FILE_0=Data.dat
        [HIERARCHICAL] INDEXFILE=Index.dat HIER_COUNT=1 HIER_0_NAME=Slide~zoom~level HIER_0_COUNT=1
        HIER_0_VAL_0=Zoom HIER_0_VAL_0_SECTION=ZOOM NONHIER_COUNT=1 NONHIER_0_NAME=Other NONHIER_0_COUNT=1
        NONHIER_0_VAL_0=Other [ZOOM] MICROMETER_PER_PIXEL_X=1 MICROMETER_PER_PIXEL_Y=1 DIGITIZER_WIDTH={TILE}
        DIGITIZER_HEIGHT={TILE} IMAGE_CONCAT_FACTOR=0 OVERLAP_X=0 OVERLAP_Y=0 IMAGE_FORMAT=JPEG
        IMAGE_FILL_COLOR_BGR=16777215"""
    (folder / "Slidedat.ini").write_text("\n".join(settings.split()).replace("~", " "))
    path.write_bytes(jpeg)
    return path


def write_leica(path, pixels, corner):
    """A macro image of 1024 x 1024 µm, and then a scan at 1 µm/px from `corner`."""

    def image(page, box, size):
        return f"""<image><pixels><dimension sizeX="{size.width}" sizeY="{size.height}" ifd="{page}"/>
            </pixels><view sizeX="{box.width}" sizeY="{box.height}" offsetX="{box.x}" offsetY="{box.y}"/>
            <scanSettings><objectiveSettings><objective>10</objective></objectiveSettings>
            <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
            </scanSettings></image>"""

    glass, scan = Box(0, 0, 1024, 1024).scale(1000), Box.of_shape(pixels.shape)
    images = image(0, glass, Box(0, 0, TILE, TILE)) + image(1, scan.shift(*corner).scale(1000), scan)
    text = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection sizeX="{glass.width}" sizeY="{glass.height}">{images}</collection></scn>"""
    layout = {"tile": (TILE, TILE), "metadata": None, "resolution": (1e4, 1e4), "resolutionunit": 3}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        writer.write(~pixels[:TILE, :TILE], description=text, **layout)
        writer.write(pixels, **layout)
    return path


def write_ngff(path, pixels, version="0.4", mpp=0.5, fill_value=0, **metadata):
    """Two levels, with the axes `t,c,z,y,x`. Version 0.3 records no pixel size, and 0.5 has shards."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    layout = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    layout = {"shards": (1, 3, 1, 128, 128), "dimension_names": list("tczyx")} if version == "0.5" else layout
    datasets = []
    for level in range(2):
        planes = np.moveaxis(halved(pixels, level), 2, 0)[None, :, None]
        chunks = (1, 1, 1, TILE, TILE)
        group.create_array(str(level), data=planes, chunks=chunks, fill_value=fill_value, **layout)
        scale = {"type": "scale", "scale": [1, 1, 1, mpp * 2**level, mpp * 2**level]}
        datasets.append(
            {"path": str(level)} | ({"coordinateTransformations": [scale]} if version > "0.3" else {})
        )
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    scales = {"axes": list("tczyx") if version == "0.3" else axes, "datasets": datasets}
    _describe(
        group,
        version,
        metadata | {"multiscales": [scales | ({"version": version} if version < "0.5" else {})]},
    )
    return path


def write_bioformats2raw(path, images, version="0.4"):
    """`images` gives the pixels and the pixel size of each name."""
    root = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    _describe(root, version, {"bioformats2raw.layout": 3})
    _describe(root.create_group("OME"), version, {"series": [str(n) for n in range(len(images))]})
    xml = ""
    for number, (name, (pixels, mpp)) in enumerate(images.items()):
        write_ngff(path / str(number), pixels, version, mpp)
        sizes = f'SizeX="{pixels.shape[1]}" SizeY="{pixels.shape[0]}" SizeC="3" SizeZ="1" SizeT="1"'
        xml += f'<Image Name="{name}"><Pixels {sizes} PhysicalSizeX="{mpp}" PhysicalSizeY="{mpp}"/></Image>'
    (path / "OME/METADATA.ome.xml").write_text(
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{xml}</OME>'
    )
    return path


def _describe(group, version, metadata):
    group.attrs.update({"ome": metadata | {"version": version}} if version == "0.5" else metadata)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
