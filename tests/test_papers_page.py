import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/papers.md"


def test_every_cited_name_is_defined_in_its_cited_file():
    text = PAGE.read_text("utf-8")
    cited = re.findall(r"\[`([\w.]+)`\]\(\.\./([\w/]+)\.py\)", text)
    assert len(cited) == text.count(".py") > 0
    for name, file in cited:
        module = import_module(file.replace("/", "."))
        attrgetter(name)(module)
        top = name.partition(".")[0]
        assert re.search(rf"^(def |class )?{top}\b", Path(module.__file__).read_text("utf-8"), re.M), name
