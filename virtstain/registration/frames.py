"""Which slide a set of coordinates belongs to, and how to carry it to slides made from the same scan."""

from __future__ import annotations

from virtstain.errors import SlideError
from virtstain.registration.warp import Scaling
from virtstain.slides.provenance import Length, Origin, Record, Scale
from virtstain.slides.slide import Slide

ASSUMED_MPP = 1.0
"""For aligned tiles that record no pixel size. Only the nucleus scores depend on it."""


class Frame(Record):
    fingerprint: str
    width: Length
    height: Length
    mpp: Scale
    source: Origin | None = None
    """For a virtual stain, where it lies in the scan that it was made from."""

    @classmethod
    def of(cls, slide: Slide, mpp: float) -> Frame:
        source = slide.provenance.source if slide.provenance else None
        return cls(
            fingerprint=slide.fingerprint, width=slide.width, height=slide.height, mpp=mpp, source=source
        )

    def mpp_of(self, slide: Slide) -> float:
        """The slide's pixel size, which may be known only from this frame or its source."""
        is_source = self.source is not None and self.source.fingerprint == slide.fingerprint
        return slide.mpp or (self.source.mpp if self.source and is_source else self.mpp)

    def into(self, other: Frame) -> Scaling | None:
        """From this frame's pixels to the other's; None if they are not of one scan."""
        for name, mine in self._scans().items():
            if (theirs := other._scans().get(name)) is not None:
                return mine.then(theirs.inverse)
        return None

    def _scans(self) -> dict[str, Scaling]:
        scans = {self.fingerprint: Scaling()}
        if source := self.source:
            scans[source.fingerprint] = Scaling(source.x, source.y, source.downsample)
        return scans


def placed(start: Slide, end: Slide, same_scan: bool) -> Scaling:
    """From one slide's pixels to another's: by their records, else by their sizes."""
    frames = [Frame.of(slide, slide.mpp or ASSUMED_MPP) for slide in (start, end)]
    if (recorded := frames[0].into(frames[1])) is not None:
        return recorded
    made_from = frames[0].source
    if same_scan and made_from is not None:
        raise SlideError(
            f"{start.path} and {end.path} do not come from the same scan, by virtstain's record. "
            "Give the source that was stained, and virtual slides of that source."
        )
    if made_from is not None and (made_from.width, made_from.height) == (end.width, end.height):
        return Scaling(made_from.x, made_from.y, made_from.downsample)
    scale = end.width / start.width
    # Without pixel sizes, only a stain and its source are known to show the same area at any size.
    sizes_agree = scale == 1 or (
        abs(scale * end.mpp / start.mpp - 1) < 0.03 if start.mpp and end.mpp else same_scan
    )
    if abs(start.height * scale - end.height) > 2 * max(scale, 1) + 0.002 * end.height or not sizes_agree:
        raise SlideError(
            f"{start.path} ({start.width} x {start.height} px) and "
            f"{end.path} ({end.width} x {end.height} px) are not known to cover the same area. "
            "Virtual slides must cover their source, and --no-register needs aligned images of one size, "
            "or with their pixel sizes."
        )
    return Scaling(scale=scale)
