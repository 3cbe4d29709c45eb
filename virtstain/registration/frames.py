"""Which slide a set of coordinates belongs to, and how to carry it to slides made from the same scan."""

from __future__ import annotations

from pydantic import Field

from virtstain.registration.warp import Scaling
from virtstain.slides.provenance import Origin, Record
from virtstain.slides.slide import Slide


class Frame(Record):
    fingerprint: str
    width: int = Field(gt=0)
    height: int = Field(gt=0)
    mpp: float = Field(gt=0)
    source: Origin | None = None
    """For a virtual stain, where it lies in the scan that it was made from."""

    @classmethod
    def of(cls, slide: Slide, known: Frame | None = None) -> Frame:
        """`known` supplies the pixel size if the slide has none and is that frame's, or its source."""
        related = () if known is None else (known, known.source)
        sizes = [frame.mpp for frame in related if frame and frame.fingerprint == slide.fingerprint]
        return cls.with_mpp(slide, slide.mpp or (sizes[0] if sizes else slide.require_mpp()))

    @classmethod
    def with_mpp(cls, slide: Slide, mpp: float) -> Frame:
        source = slide.provenance.source if slide.provenance else None
        return cls(
            fingerprint=slide.fingerprint, width=slide.width, height=slide.height, mpp=mpp, source=source
        )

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
