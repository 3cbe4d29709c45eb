"""Valid files of every kind that virtstain reads, what is done with each, and seeded damage to them."""

import io
import json
import re
import shutil
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import tifffile
import torch
from PIL import Image

import virtstain
from tests.helpers import tissue, write_tiff
from tests.slides import scanners
from virtstain import Box, VirtstainError
from virtstain.cohort.records import Records
from virtstain.modelstore.checkpoints import read_checkpoint
from virtstain.registration.annotations import read_annotations
from virtstain.slides.mask_files import read_mask
from virtstain.training.checkpoints import load_checkpoint

STORED = Path(__file__).parent / "stored"
_INTEGERS = (0, 1, 2, 3, 4, 7, 16, 255, 30_000, 65_535, 1 << 24, (1 << 31) - 1, (1 << 32) - 1)
_VALUES = (
    *_INTEGERS,
    -1,
    10**30,
    0.5,
    1e-300,
    1e300,
    float("nan"),
    None,
    True,
    "",
    "a",
    "\ud800",
    [],
    {},
    [[]],
)


def damaged(data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.7:
        if data.startswith(b"{"):
            return json.dumps(_with_other_value(json.loads(data), rng)).encode()
        if data.startswith(b"II") and rng.random() < 0.7:
            return _with_other_tag(data, rng)
        if rng.random() < 0.4 and (numbers := list(re.finditer(rb'(?<=[ "=:,\[])\d+', data[:8000]))):
            number = rng.choice(numbers)
            start, other = number.start(), str(rng.choice(_INTEGERS)).encode()
            return data[:start] + other + data[start + len(other if rng.random() < 0.5 else number[0]) :]
    # Headers lie at either end.
    at = rng.choice((rng.randrange(len(data)), rng.randrange(500), len(data) - rng.randrange(500))) % len(
        data
    )
    new = rng.choice((rng.randbytes(1), rng.randbytes(4), b"\xff\x7f", bytes(200), None))
    return data[:at] if new is None else data[:at] + new + data[at + len(new) :]


def _with_other_value(document, rng):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    node, key = rng.choice(list(places(document)) or [(document, "a")])
    node[key] = rng.choice(_VALUES)
    if rng.random() < 0.1:
        del node[key]
    return document


def _with_other_tag(data, rng):
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        tag = rng.choice([tag for page in (*file.pages, *(file.pages[0].pages or ())) for tag in page.tags])
    at = rng.choice((tag.valueoffset, tag.valueoffset, tag.offset + 4))  # its value, or its count
    return data[:at] + rng.choice(_INTEGERS).to_bytes(4, "little") + data[at + 4 :]


@dataclass(frozen=True)
class Target:
    path: Path
    use: Callable[[Path], object]
    is_checked: bool = False
    """Whether the format lets all damage be found, so that a result must be the right one."""

    @contextmanager
    def damage(self, seed):
        rng = Random(seed)
        files = [f for f in sorted(self.path.rglob("*")) if f.is_file() and not f.name.isdecimal()]
        file = rng.choice(files or [self.path])
        whole = file.read_bytes()
        file.write_bytes(damaged(whole, rng))
        try:
            yield
        finally:
            file.write_bytes(whole)

    def attempt(self, seed):
        """The result is right, or the error is ours and names the file."""
        expected = self.use(self.path) if self.is_checked else None
        with self.damage(seed):
            try:
                result = self.use(self.path)
            except VirtstainError as error:
                refusal = error
            else:
                assert not self.is_checked or np.array_equal(result, expected), f"wrong result, seed {seed}"
                return
        assert self.path.name in str(refusal), f"seed {seed}"
        while refusal is not None:
            assert not isinstance(refusal, MemoryError), f"seed {seed}"
            refusal = refusal.__cause__


def _read_slide(path):
    file = next((f for f in sorted(path.glob("*.*")) if f.suffix in (".dcm", ".mrxs")), path)
    with virtstain.open_slide(file) as slide:
        json.dumps(slide.describe(), allow_nan=False)
        assert slide.mpp is None or slide.mpp > 0
        box = Box(0, 0, 160, 160)
        pixels = [slide.overview(factor).read(box) for factor in (1, 2)]
    assert all(part.shape == (160, 160, 3) and part.dtype == np.uint8 for part in pixels)
    return pixels[0]


def _slides(folder, pixels):
    half = scanners.halved(pixels)
    for name, options in {
        "tiled.tif": {"tile": (64, 64)},
        "strips.tif": {"tile": None, "rowsperstrip": 16, "compression": "lzw"},
        "raw.tif": {"tile": None, "compression": None},
        "jpeg2000.tif": {"tile": (64, 64), "compression": "jpeg2000"},
    }.items():
        yield write_tiff(folder / name, pixels, **options)
    with tifffile.TiffWriter(folder / "a.svs") as writer:
        for level in (pixels, half):
            text = "Aperio x|MPP = 0.25"
            writer.write(level, tile=(64, 64), compression="jpeg", description=text, metadata=None)
    with tifffile.TiffWriter(folder / "planes.ome.tif") as writer:
        layout = {"tile": (64, 64), "photometric": "minisblack", "compression": "zlib"}
        writer.write(np.moveaxis(pixels, 2, 0), subifds=1, metadata={"axes": "CYX"}, **layout)
        writer.write(np.moveaxis(half, 2, 0), subfiletype=1, **layout)
    yield from (folder / "a.svs", folder / "planes.ome.tif")
    for suffix in ("jpg", "jp2", "webp", "bmp"):
        Image.fromarray(pixels).save(folder / f"a.{suffix}")
        yield folder / f"a.{suffix}"
    yield Path(shutil.copy(STORED / "v1/virtual.ome.tiff", folder))
    virtstain.write_sample(folder / "ours.zarr", virtstain.Specimen(130, 100))
    yield folder / "ours.zarr"
    yield scanners.write_ngff(folder / "sharded.zarr", pixels, "0.5")
    yield scanners.write_bioformats2raw(folder / "series.zarr", {"a": (pixels, 0.5)})
    yield scanners.write_leica(folder / "a.scn", pixels, (0, 0))
    for name in ("dicom", "mirax"):
        (folder / name).mkdir()
        yield folder / name
    for number, level in enumerate((pixels, half)):
        scanners.write_dicom(folder / f"dicom/{number}.dcm", level, 0.5 * 2**number, number)
    scanners.write_mirax(folder / "mirax/a.mrxs", pixels, (0, 0))


def _checkpoint(path):
    layers = [(3, 2, 7), (2, 4, 3), (4, 8, 3)]
    convs = [torch.nn.Conv2d(*layer) for layer in layers]
    convs += [torch.nn.ConvTranspose2d(8, 4, 3), torch.nn.ConvTranspose2d(4, 2, 3), torch.nn.Conv2d(2, 3, 7)]
    torch.save(torch.nn.ModuleDict({"model": torch.nn.Sequential(*convs)}).state_dict(), path)
    return path


def _weights(network):
    return torch.cat([tensor.flatten() for tensor in network.state_dict().values()])


def _use_model(folder):
    return _weights(virtstain.load_model(folder).generator)


def _carry(slide, points, transform):
    direction = virtstain.load_transform(transform).to_fixed
    with virtstain.open_slide(slide) as moving:
        read_annotations(points, moving).write(points.with_name("carried"), direction)


def _use_transform(slide, shapes, path):
    json.dumps(virtstain.load_transform(path).summary(), allow_nan=False)
    _carry(slide, shapes, path)


def _use_mask(slide, path):
    with virtstain.open_slide(slide) as opened:
        return read_mask(path, opened.overview(1)).grid


def _use_records(folder):
    records = Records(folder)
    return [(record.concern, records.is_current(record)) for record in records]


def _use_checkpoint(path):
    checkpoint = load_checkpoint(path)
    return checkpoint.step < checkpoint.run.recipe["steps"]


def targets(folder: Path) -> dict[str, Target]:
    torch.manual_seed(0)
    pixels = tissue(150, 110)
    found = [Target(path, _read_slide) for path in list(_slides(folder, pixels))]
    slide, transform = write_tiff(folder / "slide.tif", pixels), STORED / "v1/transform.json"
    ring = [[10, 10], [120.5, 10], [120, 90], [10, 10]]
    feature = {
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"name": "a", "classification": {"names": ["Tumor"]}},
    }
    for name in ("mask.geojson", "shapes.geojson", "outline.geojson"):
        (folder / name).write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    (folder / "points.csv").write_text('name,x,y\n"a, b",1.5,20\nc,100,30\n')
    Image.fromarray(pixels[..., 1] < 200).save(folder / "mask.png")
    tifffile.imwrite(folder / "mask.tif", pixels[..., 1] // 200, compression="zlib", rowsperstrip=32)
    for name in ("v2/student", "v2/cohort"):
        shutil.copytree(STORED / name, folder / Path(name).name)
    for file in (
        transform,
        STORED / "v2/virtual.png",
        STORED / "v2/distill-run/training/checkpoint.safetensors",
    ):
        shutil.copy(file, folder)
    found += [
        Target(folder / "virtual.png", _read_slide, is_checked=True),
        Target(folder / "mask.png", partial(_use_mask, slide), is_checked=True),
        *(Target(folder / name, partial(_use_mask, slide)) for name in ("mask.tif", "mask.geojson")),
        *(
            Target(folder / n, partial(_carry, slide, transform=transform))
            for n in ("shapes.geojson", "points.csv")
        ),
        Target(folder / "transform.json", partial(_use_transform, slide, folder / "outline.geojson")),
        Target(folder / "student", _use_model, is_checked=True),
        Target(_checkpoint(folder / "G.pth"), lambda path: _weights(read_checkpoint(path)), is_checked=True),
        Target(folder / "checkpoint.safetensors", _use_checkpoint),
        Target(folder / "cohort", _use_records),
    ]
    return {target.path.name: target for target in found}
