"""What a user sees: these tests work the mouse and read screenshots."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from tests.browser import AWKWARD
from tests.helpers import damage_tile, tissue, write_tiff
from tests.viewer.served import start, write_virtual
from virtstain import Box
from virtstain.slides.provenance import Quality, UnfamiliarityMap

MPP, GREY = 0.5, 200
SQUARE = Box(760, 520, 200, 200)
"""Blue in the source, and green in the virtual slide."""
REGION = Box(500, 300, 700, 600)
CAVEAT = "</script><b>Only a \"test\" & 'so on'</b>"
RATIOS = [[0.5, 1.0, 1.04, np.nan], [3.0, 0.2, 0.2, 0.2], [7.0, 0.2, 0.2, 2.0]]

# Resolves when, for some frames in a row, every shown pane is loaded and its picture has not changed.
SETTLED = """async () => {
  for (let still = 0, last; still < 5; ) {
    await new Promise(requestAnimationFrame);
    const panes = [...document.querySelectorAll("section:not([hidden])")];
    const viewers = panes.map((pane) => OpenSeadragon.getViewer(pane.querySelector(".image")));
    const now = viewers.map((viewer) => viewer && viewer.viewport.getBounds(true)).join();
    still = now === last && panes.every((pane) => pane.querySelector(".loading").hidden) ? still + 1 : 0;
    last = now;
    if (performance.now() > 120000) throw new Error("the page does not settle");
  }
}"""


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder, pixels = tmp_path_factory.mktemp("shown"), np.full((1100, 1700, 3), GREY, np.uint8)
    pixels[SQUARE.slices] = 0, 0, 255
    source = write_tiff(folder / f"{AWKWARD}.tif", pixels, MPP)
    quality = Quality(
        verdict="flagged",
        flags=("unfamiliar", "stain-on-glass"),
        unfamiliar_share=0.25,
        map=UnfamiliarityMap.of(np.array(RATIOS), 100),
    )
    virtual = folder / f"{AWKWARD}.ome.tiff"
    write_virtual(virtual, source, REGION, 2, CAVEAT, quality, lambda pixels: pixels[..., [0, 2, 1]])
    other = write_tiff(folder / "other.tif", pixels[::2, ::2], 2 * MPP)
    return SimpleNamespace(source=source, virtual=virtual, other=other)


def look(tab):
    """Each shown pane's picture, cut from one screenshot."""
    tab.page.evaluate(SETTLED)
    screen, stages = tab.pixels(), tab.page.locator("section:not([hidden]) .stage").all()
    return [screen[Box(**{k: round(v) for k, v in stage.bounding_box().items()}).slices] for stage in stages]


def square(picture, channels=(1, 2)):
    """Left, top, right and bottom of the blue or green patch."""
    found = np.zeros(picture.shape[:2], bool)
    for channel in channels:
        found |= picture[..., channel].astype(int) - picture[..., 0] > 127
    ((rows, columns),) = ndimage.find_objects(found.astype(int))
    return np.array((columns.start, rows.start, columns.stop, rows.stop))


def centre(locator):
    box = locator.bounding_box()
    return np.array((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))


def drag(page, locator, x, y):
    page.mouse.move(*centre(locator))
    page.mouse.down()
    page.mouse.move(*(centre(locator) + np.array((x, y))), steps=2)
    page.mouse.up()


def assert_true_scale_bars(page, pictures):
    for bar, picture in zip(page.locator(".scale").all(), pictures, strict=True):
        length, unit = bar.inner_text().split()
        microns = float(length) * {"µm": 1, "mm": 1000}[unit]
        left, _, right, _ = square(picture)
        side = SQUARE.width * MPP * bar.locator("i").bounding_box()["width"] / microns
        assert right - left == pytest.approx(side, abs=2)


def test_names_and_caveats_stay_text(tab, slides):
    with start(slides.virtual, slides.source) as viewer:
        page = tab.open(viewer.url)
        page.evaluate(SETTLED)
        assert page.locator(".name").all_inner_texts() == [slides.source.name, slides.virtual.name]
        assert page.title() == f"{slides.source.name} · virtstain"
        assert page.locator("#left option").first.text_content() == f"Source: {slides.source.name}"
        assert page.locator(".synthetic").inner_text() == f"SYNTHETIC CK7 by m. {CAVEAT}. Not for diagnosis."
        assert page.locator("img, b").count() == 0
        assert page.locator("#linked").is_hidden()


def test_zoom_and_pan_are_linked_and_the_scale_bar_stays_true(tab, slides):
    with start(slides.source, slides.virtual) as viewer:
        page = tab.open(viewer.url)
        page.uncheck("#overlay")
        images, seen = page.locator(".image"), []

        def check():
            pictures = look(tab)
            assert square(pictures[0], [2]) == pytest.approx(square(pictures[1], [1]), abs=1)
            assert_true_scale_bars(page, pictures)
            seen.append(square(pictures[0]))
            return seen[-1]

        first = check()
        drag(page, images.nth(1), 60, -30)
        assert check() - first == pytest.approx((60, -30, 60, -30), abs=2)
        page.mouse.move(*centre(images.first))
        page.mouse.wheel(0, -100)
        assert np.ptp(check()[::2]) > 1.2 * np.ptp(first[::2])
        page.keyboard.press("r")
        page.set_viewport_size({"width": 1005, "height": 700})
        assert np.ptp(check()[::2]) == pytest.approx(np.ptp(seen[-2][::2]), abs=1)
        page.click("#zoom-out")
        assert np.ptp(check()[::2]) == pytest.approx(np.ptp(seen[-2][::2]) / 2, abs=2)
        page.locator(".fit").first.click()
        assert np.ptp(check()[::2]) == pytest.approx(0.96 * 501 * SQUARE.width / 1700, abs=2)


def test_the_curtain_parts_two_slides_and_keeps_the_label(tab, slides):
    with start(slides.source, slides.virtual, slides.other) as viewer:
        page = tab.open(viewer.url)
        page.uncheck("#overlay")
        page.locator(".fit").nth(1).click()
        page.check("[value=curtain]")
        picture = look(tab)[0]
        blue, green = square(picture, [2]), square(picture, [1])
        assert blue[1::2] == pytest.approx(green[1::2], abs=1)
        assert (blue[2], green[0]) == pytest.approx((603, 603), abs=3)
        drag(page, page.locator("#curtain"), 30, 0)
        assert square(look(tab)[0], [2])[2] == pytest.approx(633, abs=6)

        page.fill("#slider", "100")
        picture = look(tab)[0]
        assert square(picture, [2]) == pytest.approx((*blue[:2], *green[2:]), abs=1)
        assert tuple(picture[1, -20]) == (0xA3, 0x16, 0x21)

        page.select_option("#left", "1")
        assert page.input_value("#right") == "0"
        assert square(look(tab)[0], [1]) == pytest.approx(square(picture), abs=1)


def test_the_overlay_colours_only_unfamiliar_squares(tab, slides):
    with start(slides.virtual) as viewer:
        page = tab.open(viewer.url)
        assert page.inner_text(".checks") == (
            "Flagged: unfamiliar tissue, stain on glass. 25.0% of the tissue is unfamiliar to the model."
        )
        assert page.locator("#legend").is_visible()
        (covered,) = look(tab)
        page.uncheck("#overlay")
        (bare,) = look(tab)
    left, top, right, _ = square(bare)
    zoom = (right - left) / SQUARE.width

    def tint(x, y):
        """At a point of the source."""
        at = round(top + (y - SQUARE.y) * zoom), round(left + (x - SQUARE.x) * zoom)
        return None if (covered[at] == bare[at]).all() else tuple(2 * covered[at].astype(int) - bare[at])

    amber, red, magenta = (pytest.approx(c, abs=10) for c in ((255, 176, 0), (232, 66, 62), (150, 0, 130)))
    assert [tint(x, 400) for x in (600, 890, 910, 1090, 1110)] == [None, None, amber, amber, None]
    assert [tint(600, y) for y in (490, 510, 800)] == [None, magenta, magenta]
    assert [tint(x, 800) for x in (1190, 1210)] == [red, None]


def test_an_unaligned_slide_says_so_and_can_be_lined_up_by_hand(tab, slides):
    with start(slides.source, slides.other) as viewer:
        page = tab.open(viewer.url)
        assert f"Not aligned with {slides.source.name}" in page.locator("header").nth(1).inner_text()
        assert page.locator("#overlay").is_hidden()
        assert_true_scale_bars(page, pictures := look(tab))
        before = np.array([square(picture) for picture in pictures])
        assert before[0] == pytest.approx(before[1], abs=1)
        page.uncheck("#linked")
        drag(page, page.locator(".image").nth(1), 0, 50)
        page.evaluate(SETTLED)
        page.check("#linked")
        drag(page, page.locator(".image").first, -40, 0)
        moved = np.array([square(picture) for picture in look(tab)]) - before
        assert moved[:, :2] == pytest.approx(np.array(((-40, 0), (-40, 50))), abs=2)


def test_a_region_beyond_the_view_says_so_until_it_is_fitted(tab, slides, tmp_path):
    corner = write_virtual(tmp_path / "corner.tif", slides.source, Box(0, 0, 100, 100))
    with start(corner, slides.virtual) as viewer:
        page = tab.open(viewer.url)
        page.evaluate(SETTLED)
        assert [note.is_visible() for note in page.locator(".outside").all()] == [False, True]
        page.locator(".fit").nth(1).click()
        page.evaluate(SETTLED)
        assert [note.is_visible() for note in page.locator(".outside").all()] == [True, False]


def test_a_warped_section_covers_its_source(tab, pair):
    with start(pair.he, pair.ihc, transform=pair.file) as viewer:
        tab.open(viewer.url)
        source, real = (ndimage.median_filter(p[..., 1], 5)[80:-80, 20:-20] < 225 for p in look(tab))
    assert 0.2 < source.mean() < 0.9
    assert (source & real).sum() / (source | real).sum() > 0.9


def test_damage_missing_facts_and_a_stopped_server_are_told(tab, slides, tmp_path):
    damage_tile(damaged := write_tiff(tmp_path / "damaged.tif", tissue(3000, 300)), 1)
    Image.new("RGB", (1, 1)).save(dot := tmp_path / "dot.png")
    unmapped = write_virtual(tmp_path / "v.tif", slides.other, quality=Quality(verdict="incomplete"))
    with start(damaged, dot, unmapped) as viewer:
        page = tab.open(viewer.url)
        page.evaluate(SETTLED)
        page.locator(".damage").nth(1).wait_for()
        assert [note.is_visible() for note in page.locator(".damage").all()] == [False, True, False]
        assert [bar.is_visible() for bar in page.locator(".scale").all()] == [True, True, False]
        assert "familiarity was not checked" in page.inner_text(".checks")
        assert page.locator("#overlay").is_hidden()
        assert page.locator("#failure").is_hidden()
        assert tab.problems == []
    page.click("#zoom-in", click_count=3, delay=50)
    page.locator("#failure").wait_for()
    page.close()
    tab.problems.clear()
