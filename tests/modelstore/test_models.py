import json
import shutil

import pytest

import virtstain
from virtstain.errors import ModelError


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny["fixed"], tmp_path / "model")


def test_he_ck7_says_that_it_is_a_demonstration():
    card = virtstain.load_model("he-ck7").card
    assert (card.name, card.mpp, card.statistics) == ("he-ck7", 1.05, "model")
    assert card.caveat == "One-patient demonstration"


def test_the_environment_sets_the_default(monkeypatch, folder):
    monkeypatch.setenv("VIRTSTAIN_MODEL", str(folder))
    assert virtstain.load_model().folder == folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99}, "newer virtstain"),
        ({"mpp": 0}, "mpp"),
        ({"statistics": "local"}, "statistics must be"),
        ({"name": "a\x00b"}, "name"),
        ({"architecture": {"width": 8, "norm": "fixed"}}, "does not hold"),
        ({"weights_sha256": "0" * 64}, "damaged"),
    ],
)
def test_a_wrong_card_is_refused_by_cause(folder, change, cause):
    card = folder / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(ModelError, match=cause):
        virtstain.load_model(folder)


def test_a_checkpoint_or_unknown_name_gets_a_remedy(tmp_path):
    (tmp_path / "g.pth").touch()
    with pytest.raises(ModelError, match="models import"):
        virtstain.load_model(tmp_path / "g.pth")
    with pytest.raises(ModelError, match="he-ck7"):
        virtstain.load_model("he-ck8")
