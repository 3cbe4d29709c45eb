"""Reading sections at random, with a bounded number of them open."""

import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from virtstain.geometry import Box
from virtstain.registration.resample import warp_box
from virtstain.registration.warp import Scaling
from virtstain.slides.readers.base import Pixels
from virtstain.slides.readers.plain import PlainReader
from virtstain.slides.slide import open_slide
from virtstain.slides.view import View
from virtstain.training.sections import Section

BUDGET = 4 << 30
_OPEN_FILE = BUDGET // min(os.sysconf("SC_OPEN_MAX") * 3 // 4 if hasattr(os, "sysconf") else 400, 2000)
"""What a pyramid counts as, so that open files stay within the limit.
A plain image counts as its decoded bytes."""


class Shelf:
    """Safe from many threads. Use it as a context manager."""

    def __init__(self) -> None:
        self._views: OrderedDict[Section, View] = OrderedDict()
        self._users, self._bytes, self._lock = Counter[Section](), 0, threading.Lock()
        self._opening = [threading.Lock() for _ in range(61)]

    def read(self, section: Section, box: Box, outside: Literal["edge", "reflect"] = "reflect") -> Pixels:
        with self._open(section) as view:
            return view.read(box, outside)

    def read_partner(self, section: Section, box: Box) -> Pixels:
        """What the serial section shows on `box` of this one."""
        assert section.partner is not None
        if section.to_partner is None:
            return self.read(section.partner, box, "edge")
        with self._open(section.partner) as view:
            return warp_box(view, section.to_partner, box, Scaling(scale=section.downsample))

    @contextmanager
    def _open(self, section: Section) -> Iterator[View]:
        with self._lock:
            self._users[section] += 1
        try:
            # Outside the shelf's lock, so that other sections can be read meanwhile.
            with self._opening[hash(section) % len(self._opening)]:
                view = self._views.get(section) or open_slide(section.scan.entry.path, section.slide_mpp).at(
                    section.mpp
                )
                with self._lock:
                    self._bytes += 0 if section in self._views else _weight(view)
                    self._views[section] = view
                    self._views.move_to_end(section)
                    while self._bytes > BUDGET and not self._users[next(iter(self._views))]:
                        self._close_oldest()
            yield view
        finally:
            with self._lock:
                self._users[section] -= 1

    def _close_oldest(self) -> None:
        _, view = self._views.popitem(last=False)
        self._bytes -= _weight(view)
        view.reader.close()

    def __enter__(self) -> "Shelf":
        return self

    def __exit__(self, *_: object) -> None:
        while self._views:
            self._close_oldest()


def _weight(view: View) -> int:
    base = view.reader.levels[0]
    return 3 * base.width * base.height if isinstance(view.reader, PlainReader) else _OPEN_FILE
