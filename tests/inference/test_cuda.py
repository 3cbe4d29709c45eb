import pytest
import torch

from tests.helpers import psnr, stain, worst

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("norm", ["fixed", "instance"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_agrees_with_the_cpu(tiny, long_slide, tmp_path, norm, precision):
    output = stain(long_slide, tmp_path / "a.tif", tiny[norm], device="cuda", precision=precision)
    assert psnr(output, stain(long_slide, tmp_path / "b.tif", tiny[norm])) >= 48


def test_the_default_model_in_fp16_agrees_with_the_cpu(small_slide, tmp_path):
    output = stain(small_slide, tmp_path / "a.tif", "he-ck7", device="cuda", precision="fp16")
    assert psnr(output, stain(small_slide, tmp_path / "b.tif", "he-ck7")) >= 48


def test_a_full_gpu_gives_the_same_pixels(small_slide, tmp_path):
    expected = stain(small_slide, tmp_path / "a.tif", "he-ck7", device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(300e6 / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert worst(stain(small_slide, tmp_path / "b.tif", "he-ck7", device="cuda"), expected) <= 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
