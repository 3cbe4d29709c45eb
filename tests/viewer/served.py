"""Starting viewers, asking them for things, and slides to show in them."""

import io
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from skimage.registration import phase_cross_correlation

import virtstain
from tests.helpers import GLASS, load
from virtstain.slides.provenance import ModelUsed, Origin, Provenance
from virtstain.slides.writers.container import Canvas
from virtstain.slides.writers.output import Output


def start(*slides, warn=print, **options):
    return virtstain.view(slides, virtstain.ViewOptions(**{"browser": False} | options), warn=warn)


def shown(*slides, **options):
    with start(*slides, **options) as viewer:
        return viewer.slides


def get(viewer, path="", method="GET", **headers):
    """`path` is relative to the page, unless it starts with a slash. Either way it is sent as it is."""
    url = urlsplit(viewer.url)
    with closing(HTTPConnection(url.netloc)) as connection:
        connection.request(method, path if path[:1] == "/" else url.path + path, None, headers)
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=reply.read())


def tile(viewer, pane, level, column, row):
    return np.asarray(Image.open(io.BytesIO(get(viewer, f"tiles/{pane}/{level}/{column}/{row}.jpg").body)))


def mosaic(viewer, pane, level=0):
    slide = viewer.slides[pane]
    rows, columns = (range(-(-side // (512 << level))) for side in (slide.height, slide.width))
    return np.vstack([np.hstack([tile(viewer, pane, level, x, y) for x in columns]) for y in rows])


def write_virtual(path, source, region=None, downsample=1, caveat="A test", quality=None, paint=None):
    """A region of `source`, shrunk by Pillow and changed by `paint`, with a virtual stain's record."""
    with virtstain.open_slide(source) as slide:
        box, mpp = region or slide.bounds, slide.mpp or 2
        size = {"width": slide.width, "height": slide.height}
        origin = Origin(
            fingerprint=slide.fingerprint, **size, mpp=mpp, x=box.x, y=box.y, downsample=downsample
        )
    pixels = np.array(Image.fromarray(load(source)[box.slices]).reduce(downsample))
    pixels = paint(pixels) if paint else pixels
    model = ModelUsed(
        name="m", weights_sha256="0", target_stain="CK7", chromogens=(), caveat=caveat, training_slides=()
    )
    record = Provenance(
        kind="virtual-stain",
        name="v",
        mpp=mpp * downsample,
        job="j",
        source=origin,
        model=model,
        quality=quality,
    )
    Output(path, "deflate").write(Canvas(*pixels.shape[1::-1], GLASS, record), lambda box: pixels[box.slices])
    return path


def offset(a, b):
    """How far `b` is shifted against `a`, in pixels."""
    window = np.outer(*map(np.hanning, a.shape[:2]))
    first, second = ((image[..., 1] - image[..., 1].mean()) * window for image in (a, b))
    return np.hypot(*phase_cross_correlation(first, second, upsample_factor=10, normalization=None)[0])
