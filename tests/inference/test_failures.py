"""No failure loses finished work or leaves something that looks complete."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from functools import partial

import numpy as np
import pytest

import virtstain
from tests.helpers import (
    COMMAND,
    GLASS,
    cli,
    damage_tile,
    load,
    random_generator,
    read_all,
    run_infer,
    save_generator,
    stain,
    tissue,
    worst,
    write_tiff,
)
from virtstain.errors import DeviceError, OutputError, SlideError
from virtstain.slides.provenance import Provenance

BLOCK_PIXELS = 2048 * 203


def interrupt(slide, out, model, blocks=3, **options):
    """Stop, as Ctrl-C would, when the network has just done one block more than `blocks`."""

    def progress(state):
        if state.done > blocks * BLOCK_PIXELS:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_infer(slide, out, model, progress, **options)


def assert_nothing_opens(folder):
    for path in folder.rglob("*"):
        with pytest.raises(SlideError):
            virtstain.open_slide(path)


def finished_blocks(folder):
    return sum(journal.read_bytes().count(b"\n") for journal in folder.glob("*/*/journal"))


def wait_for_blocks(process, folder, count):
    deadline = time.monotonic() + 120
    while finished_blocks(folder) < count:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def many_blocks(tmp_path_factory):
    return write_tiff(tmp_path_factory.mktemp("slides") / "a.tif", np.tile(tissue(2000, 300), (1, 30, 1)))


@pytest.mark.parametrize("norm", ["fixed", "instance"])
@pytest.mark.parametrize("name", ["a.ome.tiff", "a.zarr", "a.png"])
def test_an_interrupted_run_resumes_to_the_same_pixels(tiny, long_slide, tmp_path, name, norm):
    interrupt(long_slide, tmp_path / name, tiny[norm])
    assert_nothing_opens(tmp_path)
    result = run_infer(long_slide, tmp_path / name, tiny[norm])
    assert (result.resumed_pixels, result.stained_pixels) == (3 * BLOCK_PIXELS, 8301 * 203 - 3 * BLOCK_PIXELS)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert worst(read_all(result.output), stain(long_slide, tmp_path / "whole.tif", tiny[norm])) <= 1


def test_kills_and_ctrl_c_end_in_the_same_bytes(tiny, many_blocks, tmp_path):
    arguments = ["infer", many_blocks, "--model", tiny["fixed"], "--device", "cpu", "--out"]
    assert cli(*arguments, tmp_path / "whole.ome.tiff").returncode == 0
    folder, rng = tmp_path / "killed", random.Random(0)
    for sent in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        before = finished_blocks(folder)
        command = [*COMMAND, *arguments, folder / "a.ome.tiff"]
        # A shell's background jobs inherit SIGINT ignored.
        listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
            wait_for_blocks(process, folder, before + 2)
            time.sleep(rng.uniform(0, 0.03))
            process.send_signal(sent)
            message = process.communicate()[1]
        assert process.returncode == (130 if sent == signal.SIGINT else -9)
        assert "Traceback" not in message
        assert_nothing_opens(folder)
    last = cli(*arguments, folder / "a.ome.tiff")
    assert "resumed after" in last.stderr
    assert (folder / "a.ome.tiff").read_bytes() == (tmp_path / "whole.ome.tiff").read_bytes()


@pytest.mark.parametrize("short_by", [2_000_000, 100])
def test_a_full_disk_keeps_finished_work(tiny, long_slide, tmp_path, short_by):
    whole = run_infer(long_slide, tmp_path / "whole.tif", tiny["fixed"]).output
    out, limits = tmp_path / "full" / "a.tif", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (whole.stat().st_size - short_by, limits[1]))
    try:
        with pytest.raises(OutputError, match=r"cannot be written.*Finished work is kept"):
            run_infer(long_slide, out, tiny["fixed"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_nothing_opens(out.parent)
    assert run_infer(long_slide, out, tiny["fixed"]).resumed_pixels >= BLOCK_PIXELS
    assert np.array_equal(load(out), load(whole))


def test_a_corrupt_tile_is_named_and_finished_work_is_kept(tiny, tmp_path):
    slide = write_tiff(tmp_path / "slide.tif", tissue(8301, 203), compression="jpeg")
    damage_tile(slide, 26)
    with pytest.raises(SlideError, match="x=6656, y=0"):
        run_infer(slide, tmp_path / "out/a.tif", tiny["fixed"], mask=False)
    assert finished_blocks(tmp_path / "out") == 3
    assert_nothing_opens(tmp_path / "out")


@pytest.mark.parametrize("change", ["slide", "model", "settings"])
def test_old_work_is_never_mixed_in(tiny, long_slide, tmp_path, change):
    slide, model, options = shutil.copy(long_slide, tmp_path / "slide.tif"), tiny["fixed"], {}
    interrupt(slide, tmp_path / "a.tif", model)
    if change == "slide":
        write_tiff(slide, load(long_slide)[::-1])
        os.utime(slide, ns=(0, long_slide.stat().st_mtime_ns))
    elif change == "model":
        model = save_generator(tmp_path / "fixed", random_generator(seed=1, norm="fixed"))
    else:
        options = {"statistics": "local"}
    assert run_infer(slide, tmp_path / "a.tif", model, **options).resumed_pixels == 0
    assert np.array_equal(load(tmp_path / "a.tif"), stain(slide, tmp_path / "b.tif", model, **options))


def test_a_mistyped_run_does_not_discard_finished_work(tiny, long_slide, tmp_path):
    interrupt(long_slide, tmp_path / "a.tif", tiny["fixed"])
    interrupt(long_slide, tmp_path / "a.tif", tiny["instance"], blocks=1)
    assert run_infer(long_slide, tmp_path / "a.tif", tiny["fixed"]).resumed_pixels == 3 * BLOCK_PIXELS


def test_two_runs_cannot_share_an_output(tiny, long_slide, tmp_path):
    others = []

    def progress(state):
        if state.stage == "finish":
            others.append(cli("infer", long_slide, "--out", tmp_path / "a.tif", "--model", tiny["instance"]))

    assert run_infer(long_slide, tmp_path / "a.tif", tiny["fixed"], progress).status == "done"
    assert others[0].returncode == 1
    assert "another run" in others[0].stderr


def test_a_finished_output_is_left_alone(tiny, small_slide, tmp_path):
    before = run_infer(small_slide, tmp_path / "a.tif", tiny["fixed"]).output.stat()
    assert run_infer(small_slide, tmp_path / "a.tif", tiny["fixed"]).status == "up-to-date"
    with pytest.raises(OutputError, match="--overwrite"):
        run_infer(small_slide, tmp_path / "a.tif", tiny["instance"])
    assert (tmp_path / "a.tif").stat().st_mtime_ns == before.st_mtime_ns
    with pytest.raises(OutputError, match="input"):
        run_infer(small_slide, small_slide, tiny["fixed"], overwrite=True)


def test_an_earlier_releases_output_is_up_to_date_until_its_slide_changes(tiny, tmp_path, monkeypatch):
    slide, out = write_tiff(tmp_path / "a.tif", tissue(90, 70)), tmp_path / "b.tif"
    with monkeypatch.context() as earlier:
        earlier.setattr("virtstain.inference.run.__version__", "0.1.0")
        earlier.setattr("virtstain.inference.run.Provenance", partial(Provenance, software="virtstain 0.1.0"))
        run_infer(slide, out, tiny["fixed"], precision="fp16")
    again = run_infer(slide, out, tiny["fixed"], precision=None)
    assert (again.status, again.precision) == ("up-to-date", "fp16")
    with pytest.raises(OutputError, match="--overwrite"):
        run_infer(slide, out, tiny["fixed"], precision="fp32")
    slide.touch()
    with pytest.raises(OutputError, match="--overwrite"):
        run_infer(slide, out, tiny["fixed"], precision=None)


def test_overflow_is_an_error_and_not_a_picture(small_slide, tmp_path):
    generator = random_generator(norm="none")
    generator.stem.conv.weight *= 1e30
    generator.head.weight *= 1e30
    with pytest.raises(DeviceError, match="not finite"):
        run_infer(small_slide, tmp_path / "a.png", save_generator(tmp_path / "model", generator))


def test_a_slide_of_glass_is_done(tiny, tmp_path):
    slide = write_tiff(tmp_path / "slide.tif", np.full((700, 2500, 3), 240, np.uint8))
    result = run_infer(slide, tmp_path / "a.tif", tiny["instance"], preview=True)
    assert result.status == "no-tissue"
    assert (load(result.output) == GLASS).all()
