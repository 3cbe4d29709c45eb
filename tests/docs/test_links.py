"""The manual's links to its own files. Those to the web are not followed."""

import re
from urllib.parse import urlsplit

from tests.docs.pages import README, ROOT, every_page, tokens


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [url for url in map(urlsplit, filter(None, targets)) if not url.scheme]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = (found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@every_page
def test_links_lead_somewhere(page):
    for link in links(page):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_lists_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {ROOT / link.path for link in links(README)}
