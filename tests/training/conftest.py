import pytest

from tests.training.runs import train


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """They take a third of a small run. `trained`, which is set up earlier, and subprocesses draw them."""
    monkeypatch.setattr("virtstain.training.folder.draw_curves", lambda *_, **__: b"")


@pytest.fixture(scope="session")
def pairs(pair):
    path = pair.he.with_name("pairs.csv")
    path.write_text("source,target,transform\nhe.tif,ihc.tif,transform.json\n")
    return path


@pytest.fixture(scope="session")
def trained(pairs, tmp_path_factory):
    """An uninterrupted run. Its image pool fills after 13 steps, and its statistics freeze after 6."""
    return train(pairs, tmp_path_factory.mktemp("trained") / "m")
