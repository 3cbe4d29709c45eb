import os

import pytest

import virtstain
from virtstain.errors import OutputError
from virtstain.files import check_output
from virtstain.reports.evaluation import check_folder


def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path, small_slide, monkeypatch):
    check_output(tmp_path / "new/folders/a.csv", overwrite=False)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="no folder"):
        virtstain.register(small_slide, small_slide, tmp_path / "file/a.json")
    monkeypatch.setattr(os, "access", lambda *_: False)  # no permission stops root
    with pytest.raises(OutputError, match="read-only"):
        check_folder(tmp_path / "report", overwrite=False)
