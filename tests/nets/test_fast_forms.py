from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.helpers import random_generator, tissue
from virtstain import Box
from virtstain.nets.alone import AloneGenerator
from virtstain.nets.fast import FastGenerator
from virtstain.nets.field import FieldNormaliser
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import CACHED, MATRIX_UNITS, Builder
from virtstain.nets.pixels import head_to_pixels, to_exact_input, to_input, to_pixels
from virtstain.nets.stages import Place

CPU = Target(torch.device("cpu"), torch.float32)
layouts = pytest.mark.parametrize(
    "layout", [CACHED, replace(CACHED, band_pixels=2), MATRIX_UNITS], ids=["cpu", "thin bands", "gpu"]
)
downs = pytest.mark.parametrize("down", ["stride", "blur"])
ups = pytest.mark.parametrize("up", ["transpose", "blur"])


def window(core, margin):
    return torch.from_numpy(tissue(core.width + 2 * margin, core.height + 2 * margin))


@layouts
@downs
@ups
@pytest.mark.parametrize("norm", ["fixed", "none"])
def test_fast_form_equals_the_plain_one(layout, down, up, norm):
    generator, core = random_generator(norm=norm, down=down, up=up), Box(-8, 12, 52, 36)
    fast = FastGenerator(Builder(generator, CPU, layout))
    pixels, m = window(core, fast.margin), fast.margin
    expected = generator(to_input(pixels[None]))[:, :, m:-m, m:-m]
    torch.testing.assert_close(fast(pixels, core)[0].tanh(), expected, atol=2e-5, rtol=0)


@layouts
@downs
@ups
def test_a_field_of_one_tiles_statistics_gives_that_tiles_output(layout, down, up):
    generator, core = random_generator(down=down, up=up), Box(0, 0, 44, 60)
    fast = FastGenerator(Builder(generator, CPU, layout, fold=False))
    pixels, m = window(core, fast.margin), fast.margin
    table = AloneGenerator(generator, CPU, careful=False).statistics(pixels[None])[None]
    channels = [unit.conv.out_channels for _, unit in generator.named_units()]
    output = fast(pixels, core, FieldNormaliser(table, Box(0, 0, 1, 1), 256, core.grow(m), channels))[
        0
    ].tanh()
    torch.testing.assert_close(output, generator(to_input(pixels[None]))[:, :, m:-m, m:-m], atol=1e-3, rtol=0)


def test_the_field_is_bilinear_between_cell_centres():
    table = torch.rand(3, 4, 2, 5, generator=torch.Generator().manual_seed(0)) + 0.5
    x = torch.ones(1, 5, 17, 25).contiguous(memory_format=torch.channels_last)
    output = FieldNormaliser(table, Box(2, 1, 4, 3), 32, Box(64, 32, 128, 96), [5])(
        x, 0, Place(20, 12, span=4), relu=False
    )
    mean, deviation = F.interpolate(table.permute(2, 3, 0, 1), (17, 25), mode="bilinear", align_corners=True)
    torch.testing.assert_close(output[0], (1 - mean) / deviation)


@pytest.mark.parametrize("batch", [1, 3])
@downs
@ups
def test_tiles_run_alone_equal_the_plain_form(batch, down, up):
    generator = random_generator(down=down, up=up)
    pixels = torch.from_numpy(tissue(45, 38 * batch)).unflatten(0, (batch, 38))
    output = AloneGenerator(generator, CPU, careful=True)(pixels).tanh()
    torch.testing.assert_close(output, generator(to_input(pixels))[:, :, :38, :45], atol=1e-3, rtol=0)


@given(st.integers(0, 9), st.sampled_from(["stride", "blur"]), st.sampled_from(["transpose", "blur"]))
def test_margin_holds_the_receptive_field_and_little_more(blocks, down, up):
    generator = random_generator(width=1, blocks=blocks, norm="none", down=down, up=up).double()
    for parameter in generator.parameters():
        parameter.fill_(0.01)
    x = torch.ones(1, 3, 8, 244, dtype=torch.float64, requires_grad=True)
    generator(x)[..., 120:124].sum().backward()
    seen = x.grad.abs().sum((0, 1, 2)).nonzero()
    radius = max(120 - seen.min(), seen.max() - 123)
    assert radius <= FastGenerator(Builder(generator.float(), CPU, CACHED)).margin <= radius + 8


def test_every_grey_level_survives_bfloat16():
    levels = torch.arange(256, dtype=torch.uint8).view(1, 1, 256, 1)
    assert torch.equal(to_exact_input(levels, torch.bfloat16).float(), to_exact_input(levels, torch.float32))
    assert torch.equal(to_pixels(to_input(levels)), levels)


def test_a_heads_pixels_do_not_depend_on_where_its_rows_end():
    edges = torch.atanh((torch.arange(1.0, 256) - 128) / 127.5)  # where one grey level turns into the next
    head = (edges + 1e-7 * torch.arange(-20, 20)[:, None]).view(1, 1, 1, -1)
    whole = head_to_pixels(head)
    assert torch.equal(whole, torch.cat([head_to_pixels(part) for part in head.split(7, 3)], 2))
    assert (whole.int() - to_pixels(head.tanh())).abs().max() <= 1
