"""Without a GPU, Triton's interpreter runs the kernel, and its compiler builds it for an H100."""

import importlib
import sys

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import psnr, random_generator, run_infer, stain, tissue, worst, write_tiff
from virtstain import Box
from virtstain.errors import UsageError
from virtstain.nets.fast import FastGenerator
from virtstain.nets.fp8 import Fp8Builder, has_fp8
from virtstain.nets.kernels import Target
from virtstain.nets.layouts import MATRIX_UNITS, Builder
from virtstain.nets.pixels import head_to_pixels, to_input
from virtstain.nets.ranges import measure_ranges

triton = pytest.importorskip("triton")
KERNEL = "virtstain.nets.fp8_kernel"
cuda = pytest.mark.skipif(
    not (torch.cuda.is_available() and has_fp8(torch.device("cuda"))),
    reason="there is no CUDA device with FP8",
)


def convert_float(values, source, destination, rounding):
    """The interpreter's own conversion loses the carry when it rounds up to a power of two."""
    formats = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
    converted = torch.from_numpy(values.copy()).view(formats[source.name]).to(formats[destination.name])
    return converted.view(torch.uint8).numpy()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def device(request, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(request.param == "cpu")))
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_float)
    sys.modules.pop(KERNEL, None)
    yield torch.device(request.param)
    sys.modules.pop(KERNEL, None)


@pytest.mark.parametrize("channels", [32, 96, 256])
@pytest.mark.parametrize("adds", [False, True])
def test_the_kernel_equals_a_plain_convolution(device, channels, adds):
    module, rng = importlib.import_module(KERNEL), torch.Generator().manual_seed(channels)
    x, weight = (
        torch.randn(shape, generator=rng).to(module.FP8)
        for shape in ((13, 17, channels), (channels, 3, 3, channels))
    )
    scale, bias = torch.rand(channels, generator=rng) / 20, torch.randn(channels, generator=rng)
    stream = torch.randn(15, 19, channels, generator=rng).half()
    weights = tuple(part.to(device) for part in (weight, scale, bias))
    narrow, wide = module.convolve(x.to(device), weights, 3.0, stream.to(device) if adds else None)
    y = (
        F.conv2d(x.float().permute(2, 0, 1), weight.float().permute(0, 3, 1, 2)).permute(1, 2, 0) * scale
        + bias
    )
    y = y + stream[2:-2, 2:-2] if adds else y.relu()
    torch.testing.assert_close(narrow.cpu().float(), 3 * y, atol=0.05, rtol=1 / 15)
    if adds:
        torch.testing.assert_close(wide.cpu().float(), y, atol=0.02, rtol=1e-3)


@pytest.mark.parametrize("down", ["stride", "blur"])
def test_fp8_follows_the_plain_form(device, down):
    generator, core = random_generator(width=8, norm="fixed", down=down), Box(-16, 16, 32, 16)
    exact = FastGenerator(Builder(generator, Target(torch.device("cpu"), torch.float32), MATRIX_UNITS))
    pixels = torch.from_numpy(tissue(core.width + 2 * exact.margin, core.height + 2 * exact.margin))
    ranges = measure_ranges(generator, to_input(pixels[None]))[0]
    fast = FastGenerator(Fp8Builder(generator, Target(device, torch.float16), ranges))
    (head, probes), (expected, embedding) = fast(pixels.to(device), core), exact(pixels, core)
    assert psnr(head_to_pixels(head).cpu().numpy(), head_to_pixels(expected).numpy()) > 40
    assert (probes.cpu() - embedding).norm() < 0.05 * embedding.norm()


@pytest.mark.parametrize("adds", [False, True])
def test_the_kernel_compiles_for_an_h100s_tensor_cores(adds, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module(KERNEL)
    constants = module.tiling(256, large=True) | ({} if adds else {"stream": None})
    types = ["*fp8e4nv"] * 2 + ["*fp32"] * 2 + ["*fp16", "*fp8e4nv", "*fp16", "fp32", "i32", "i32"]
    signature = dict(zip(module.kernel.arg_names, types, strict=False)) | dict.fromkeys(
        constants, "constexpr"
    )
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if "*" in kind}
    source = triton.compiler.ASTSource(module.kernel, signature, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), module.LAUNCH)
    assert "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3" in built.asm["ptx"]
    assert "cp.async" in built.asm["ptx"], "loads do not overlap the arithmetic"
    assert built.metadata.shared <= 227 * 1024


@cuda
def test_cuda_stains_in_fp8_whatever_the_windows(tmp_path):
    model, slide = "he-ck7", write_tiff(tmp_path / "a.tif", tissue(700, 500), mpp=1.05)
    whole, tiled = (
        stain(slide, tmp_path / f"{size}.png", model, device="cuda", precision="fp8", tile_size=size)
        for size in (None, 400)
    )
    assert psnr(whole, stain(slide, tmp_path / "exact.png", model)) > 45
    assert psnr(whole, tiled) > 45
    assert worst(whole, tiled) < 20


def test_fp8_is_refused_on_a_cpu(tiny, small_slide, tmp_path):
    with pytest.raises(UsageError, match="NVIDIA GPU"):
        run_infer(small_slide, tmp_path / "a.png", tiny["fixed"], precision="fp8")
