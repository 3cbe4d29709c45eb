import numpy as np
import pytest
import pywt
from skimage.color import hed2rgb

from tests.helpers import tissue
from virtstain.errors import UsageError
from virtstain.metrics.markers import Unmixer
from virtstain.metrics.tally import Correlation
from virtstain.metrics.texture import detail_energies
from virtstain.slides.provenance import CHROMOGENS, Chromogen


def test_pooled_correlation_is_that_of_all_the_data():
    a, noise = np.random.default_rng(0).normal(size=(2, 50))
    pooled = Correlation.of(a[:9], (a + noise)[:9]) + Correlation.of(a[9:], (a + noise)[9:])
    assert pooled.value == pytest.approx(np.corrcoef(a, a + noise)[0, 1])
    assert np.isnan(Correlation.of(a, np.full(50, 0.3)).value)


def test_dab_is_told_from_haematoxylin():
    amounts = np.zeros((4, 12, 3))
    amounts[:, :8, 0], amounts[:, 4:, 2] = 0.08, 0.08
    found = Unmixer([CHROMOGENS["dab"]])((hed2rgb(amounts) * 255).astype(np.uint8), 255)
    assert found.ravel() == pytest.approx([0, 0.08 * 6, 0.08 * 6], abs=0.03)


def test_a_chromogen_like_the_counterstain_is_refused():
    with pytest.raises(UsageError, match="clearly other colours"):
        Unmixer([Chromogen(name="blue", rgb=(120, 113, 182))])


def test_detail_energy_is_that_of_a_2d_wavelet_transform():
    grey = tissue(512, 384)[..., 1].copy()
    expected = [
        sum(np.sum(band**2) for band in bands) for bands in pywt.wavedec2(grey, "db2", level=4)[:0:-1]
    ]
    assert detail_energies(grey) == pytest.approx(expected, rel=0.1)
