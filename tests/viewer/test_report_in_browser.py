from PIL import Image

import virtstain
from tests.browser import AWKWARD
from tests.helpers import tissue


def test_the_evaluation_report_shows_names_as_text_and_needs_nothing_else(tab, tmp_path):
    folders = [tmp_path / name for name in ("real", f"model {AWKWARD}", "other")]
    for shift, folder in enumerate(folders):
        folder.mkdir()
        Image.fromarray(tissue(250, 224)[:, shift : shift + 240]).save(folder / f"{AWKWARD}.png")
    evaluation = virtstain.evaluate(folders[0], folders[1:], options=virtstain.EvalOptions(register=False))
    page = tab.open(virtstain.save_report(evaluation, tmp_path / AWKWARD))
    assert AWKWARD in page.locator("td").all_inner_texts()
    assert f"model {AWKWARD}" in page.locator("figcaption").all_inner_texts()
    pictures = page.locator("img").evaluate_all("all => all.map(image => [image.alt, image.naturalWidth])")
    assert f"model {AWKWARD}" in dict(pictures)
    assert all(width > 100 for _, width in pictures)
