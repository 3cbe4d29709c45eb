import numpy as np

import virtstain
from tests.browser import AWKWARD
from tests.cohort.cohorts import run
from tests.helpers import identity_generator, save_generator, tissue, write_tiff


def test_the_page_shows_the_worst_first_and_names_as_text(tab, tmp_path):
    generator = identity_generator()
    generator.head.weight *= 1.5
    generator.head.bias *= 1.5
    model, folder = save_generator(tmp_path / "m", generator, caveat="<b>Odd</b>"), tmp_path / "in"
    virtstain.calibrate(model, write_tiff(tmp_path / "training.tif", tissue(1024, 1024)))
    folder.mkdir()
    write_tiff(folder / "a fine.tif", tissue(512, 384))
    write_tiff(folder / "b blank.tif", np.full((200, 200, 3), 245, np.uint8))
    write_tiff(folder / f"c {AWKWARD}.tif", np.ascontiguousarray(tissue(512, 384)[..., (1, 0, 2)] // 2 + 60))
    (folder / f"d {AWKWARD}.svs").touch()
    page = tab.open(run(folder, tmp_path / "out", model).report)
    assert page.locator("h2 .name").all_inner_texts() == [f"d {AWKWARD}", f"c {AWKWARD}", "b blank", "a fine"]
    assert page.locator("h2 .tag").all_inner_texts() == ["failed", "flagged", "no-tissue", "passed"]
    assert f"{AWKWARD}.svs is empty" in page.locator("section").first.inner_text()
    assert "<b>Odd</b>" in page.inner_text("body")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [640, 640]
