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
