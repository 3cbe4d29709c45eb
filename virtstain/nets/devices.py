"""Choosing a device and a precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from virtstain.errors import DeviceError, UsageError
from virtstain.nets.kernels import Target

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_target(device: str | None = None, precision: str | None = None) -> Target:
    """By default: CUDA in fp16; else Apple's GPU in fp32; else the CPU, in bf16 if it has that natively."""
    chosen = _device(device)
    if precision is None:
        native_bf16 = chosen.type == "cpu" and cpu_has_bf16()
        precision = "fp16" if chosen.type == "cuda" else "bf16" if native_bf16 else "fp32"
    if precision not in DTYPES:
        raise UsageError(f"--precision {precision} is unknown. Use {', '.join(DTYPES)}.")
    return Target(chosen, DTYPES[precision])


def choose_training_target(device: str | None = None, precision: str | None = None) -> Target:
    """Like `choose_target`, but bf16 on the GPUs that have it: gradients underflow in fp16."""
    chosen = _device(device)
    if precision is None and chosen.type == "cuda" and torch.cuda.get_device_capability(chosen) >= (8, 0):
        precision = "bf16"
    return choose_target(device, precision)


def device_names(devices: str | None) -> list[str]:
    """Of `all`, or of a list between commas."""
    if (devices or "").strip().lower() == "all":
        return [f"cuda:{n}" for n in range(torch.cuda.device_count())] or [str(_device(None))]
    names = [str(_device(name.strip())) for name in (devices or "auto").split(",")]
    if any(name != "cpu" and names.count(name) > 1 for name in names):
        raise UsageError(f"--device {devices} names one device twice.")
    return names


def precision_of(target: Target) -> str:
    return next(name for name, dtype in DTYPES.items() if dtype == target.dtype)


def cpu_has_bf16() -> bool:
    # oneDNN's own test also passes for plain AVX-512, where bf16 is emulated and slower than fp32.
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


@contextmanager
def within_memory(target: Target, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise DeviceError(f"{target.device} ran out of memory. {remedy}") from error
        raise


@contextmanager
def running_on(target: Target) -> Iterator[None]:
    """Inference settings."""
    with torch.inference_mode(), tuned_for(target):
        yield


@contextmanager
def tuned_for(target: Target) -> Iterator[None]:
    """cuDNN tunes its kernels, and TF32 is off, so that fp32 means fp32."""
    cudnn = torch.backends.cudnn
    # torch 2.9 added a second switch for TF32, and refuses the first once a program has used the second.
    exact = (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
    with ExitStack() as stack:
        for owner, name, value in ((cudnn, "benchmark", True), exact):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if target.device.type == "cuda":
            stack.enter_context(torch.cuda.device(target.device))
        yield


def _device(name: str | None) -> torch.device:
    if name is None or name.lower() == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name.lower())
    except RuntimeError:
        raise UsageError(f"--device {name} is unknown. Use cpu, cuda, cuda:N or mps.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if backend is not None and hasattr(backend, "device_count") else 0
    if (device.index or 0) >= count:
        raise DeviceError(
            f"--device {name} is missing: torch {torch.__version__} sees {count} {device.type} devices. "
            "Use --device cpu, or check the driver and the torch build."
        )
    return torch.device(device.type, device.index or 0)
