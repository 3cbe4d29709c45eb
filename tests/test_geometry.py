import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from virtstain import Box

boxes = st.builds(Box, st.integers(-50, 50), st.integers(-50, 50), st.integers(1, 40), st.integers(1, 40))


@given(boxes, st.integers(1, 50))
def test_split_covers_each_pixel_once(box, size):
    counts = np.zeros(box.shape, int)
    for piece in box.split(size):
        counts[piece.within(box)] += 1
    assert (counts == 1).all()


@given(boxes, boxes)
def test_clip_is_the_shared_pixels(a, b):
    assert set(a.clip(b).points()) == set(a.points()) & set(b.points())


@given(boxes, st.integers(1, 20))
def test_cells_are_those_touched(box, size):
    assert set(box.cells(size).points()) == {(x // size, y // size) for x, y in box.points()}
