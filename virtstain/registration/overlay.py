"""The picture by which a transform is checked."""

from virtstain.geometry import Box
from virtstain.pictures.overlay import draw_overlay
from virtstain.registration.resample import resample, warp_box
from virtstain.registration.transform import LEFT_OUT, Transform
from virtstain.registration.warp import Scaling, lattice
from virtstain.slides.readers.base import Pixels
from virtstain.slides.slide import Slide

SIDE = 1200


def overlay_picture(transform: Transform, fixed: Slide, moving: Slide) -> Pixels:
    """Both slides over the fixed one's tissue."""
    side = transform.fixed
    enlarge = SIDE / max(side.labels.shape)
    box = Box(0, 0, *(max(round(n * enlarge), 1) for n in side.labels.shape[::-1]))
    to_fixed = Scaling(scale=1 / enlarge).then(side.grid)
    in_moving = to_fixed.scale * side.frame.mpp / transform.moving.frame.mpp
    return draw_overlay(
        resample(fixed.overview(to_fixed.scale * 1.4), to_fixed, box),
        warp_box(moving.overview(in_moving * 1.4), transform.to_moving, box, to_fixed),
        side.label_at(to_fixed(lattice((0.5, 0.5), 1, box.shape))) == LEFT_OUT,
    )
