"""The moving slide as a pyramid in the fixed slide's frame."""

from collections.abc import Callable
from pathlib import Path

from virtstain import __version__
from virtstain.files import digest
from virtstain.geometry import Box
from virtstain.registration.resample import warp_box
from virtstain.registration.transform import Transform
from virtstain.registration.warp import Scaling
from virtstain.slides.provenance import Origin, Provenance
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import Slide
from virtstain.slides.tissue import glass_colour
from virtstain.slides.view import in_pieces
from virtstain.slides.writers.container import Canvas
from virtstain.slides.writers.output import Output

_PIECE = 1024


def write_warped(
    output: Output, transform: Transform, moving: Slide, progress: Callable[[int, int], None] | None = None
) -> Path:
    """Block by block, in bounded memory, and resumably. What the moving slide does not show is its glass."""
    frame, made = transform.fixed.frame, moving.provenance
    shapes = [(warp.affine.tobytes(), warp.offsets.tobytes(), warp.grid) for warp in transform.warps]
    record = Provenance(
        kind="warped",
        synthetic=made is not None and made.synthetic,
        name=f"{made.name} Warped." if made else "Section warped by virtstain",
        mpp=frame.mpp,
        job=digest(__version__, frame, transform.moving.frame, moving.change_stamp, shapes, output.encoding),
        source=Origin(**frame.model_dump(exclude={"source"}), x=0, y=0, downsample=1),
        model=made.model if made else None,
        settings={"moving_fingerprint": moving.fingerprint, "encoding": output.encoding},
    )
    view, direction = moving.scaled(max(transform.zoom, 1)), transform.to_moving

    glass = glass_colour(moving.thumbnail)

    def render(block: Box) -> Pixels:
        return in_pieces(block, _PIECE, lambda piece: warp_box(view, direction, piece, Scaling(), glass))

    if not output.already_holds(record.job):
        output.write(Canvas(frame.width, frame.height, glass, record), render, progress)
    return output.path
