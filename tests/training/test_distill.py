import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import virtstain
from tests.helpers import (
    cli,
    identity_generator,
    plain,
    psnr,
    save_generator,
    stain,
    tissue,
    worst,
    write_tiff,
)
from tests.training.runs import assert_identical, interrupt_after
from virtstain import Box
from virtstain.errors import TrainingError
from virtstain.inference.arrays import ArrayStainer
from virtstain.nets.architecture import Architecture
from virtstain.nets.devices import choose_target
from virtstain.nets.fast import FastGenerator
from virtstain.nets.layouts import CACHED, MATRIX_UNITS, Builder
from virtstain.nets.pixels import to_input
from virtstain.nets.student import Student

QUICK = virtstain.DistillOptions(
    steps=250, crop_size=64, batch_size=4, blocks=1, check_every=250, device="cpu", name="s"
)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Turns what is dark brown."""
    generator = identity_generator()
    generator.head.weight[:, :3, 3, 3] = torch.tensor([[0, 1.0, 0], [0, 1.8, 0], [0, 2.6, 0]])
    generator.head.bias[:] = torch.tensor((-0.5, -2.0, -3.4))
    return save_generator(tmp_path_factory.mktemp("teacher") / "teacher", generator)


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_tiff(tmp_path_factory.mktemp("slide") / "he.tif", tissue(700, 400))


@pytest.mark.parametrize("layout", [CACHED, MATRIX_UNITS])
@pytest.mark.parametrize("width", [16, 128])
def test_a_students_fast_form_equals_its_plain_one(layout, width):
    torch.manual_seed(0)
    student = Student(Architecture(family="student", norm="none", width=width, blocks=2)).requires_grad_(
        False
    )
    fast = FastGenerator(Builder(student, choose_target("cpu", "fp32"), layout))
    core, pixels = Box(40, 32, 52, 44), torch.from_numpy(tissue(160, 120))
    expected = student(to_input(pixels[None]))[..., *core.slices]
    assert torch.allclose(fast(pixels[core.grow(fast.margin).slices], core)[0].tanh(), expected, atol=1e-5)


@pytest.mark.parametrize("norm", ["fixed", "instance"])
def test_arrays_are_stained_like_slides(tiny, slide, tmp_path, norm):
    stainer = ArrayStainer(virtstain.load_model(tiny[norm]), choose_target("cpu", "fp32"))
    whole = stain(slide, tmp_path / "a.png", tiny[norm], mask=False)
    assert worst(stainer(tissue(700, 400), 64), whole[64:-64, 64:-64]) <= 1


def test_a_student_copies_its_teacher_on_other_tissue(teacher, slide, tmp_path):
    result = virtstain.distill(teacher, slide, tmp_path / "s", QUICK)
    other = virtstain.Specimen(dense=True, seed=3).render(Box(0, 0, 500, 300))
    student = stain(
        write_tiff(tmp_path / "other.tif", other), tmp_path / "a.png", result.model, tile_size=200
    )
    measured = psnr(student, plain(virtstain.load_model(teacher).generator, other))
    assert measured > 27
    assert result.scores["psnr_db"] == pytest.approx(measured, abs=4)
    assert result.scores["DAB_dice"] > 0.85
    card = virtstain.load_model(result.model).card
    assert (card.architecture.family, card.caveat, card.name) == ("student", "Random weights", "s")
    assert f"{result.scores['psnr_db']:.1f} dB" in card.limits[0]


@pytest.mark.parametrize("pale", [False, True], ids=["marker held out", "none held out"])
def test_a_student_that_lost_the_marker_is_not_saved(teacher, tmp_path, pale):
    pixels = tissue(700, 400)
    pixels[:, 400:] = pixels[:, 400:] // 3 + 165 if pale else pixels[:, 400:]
    options = replace(QUICK, steps=2, holdout=Box(512, 0, 200, 400))
    with pytest.raises(TrainingError, match="lost the DAB marker"):
        virtstain.distill(teacher, write_tiff(tmp_path / "he.tif", pixels), tmp_path / "s", options)
    assert not (tmp_path / "s/model.json").exists()


def test_an_instance_models_distillation_resumes_exactly(tiny, slide, tmp_path):
    options = replace(QUICK, steps=8, least_dice=0)
    with pytest.raises(KeyboardInterrupt):
        virtstain.distill(tiny["instance"], slide, tmp_path / "a", options, progress=interrupt_after(3))
    assert virtstain.distill(tiny["instance"], slide, tmp_path / "a", options).resumed_steps == 3
    flags = "--steps 8 --crop-size 64 --batch-size 4 --blocks 1 --least-dice 0 --device cpu --name s --json"
    done = cli(
        "distill", "--model", tiny["instance"], "--slides", slide, "--out", tmp_path / "b", *flags.split()
    )
    assert json.loads(done.stdout)["status"] == "done"
    assert_identical(tmp_path / "a", tmp_path / "b")


def test_the_built_in_student_is_faithful_on_the_held_out_arm(shared, tmp_path):
    slide, region = shared / "data/sections/pancreas-he.svs", Box(10500, 8700, 1536, 1536)
    teacher, student = (
        stain(slide, tmp_path / f"{name}.png", name, region=region) for name in ("he-ck7", "he-ck7-fast")
    )
    assert np.mean(teacher.min(2) < 200) > 0.5
    assert psnr(teacher, student) > 28
