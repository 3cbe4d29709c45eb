"""When a model is run in 8 bits."""

from virtstain.errors import UsageError
from virtstain.modelstore.model import Model
from virtstain.nets.fast import FastNetwork
from virtstain.nets.fp8 import CHANNEL_MULTIPLE, has_fp8
from virtstain.nets.integers import cpu_has_int8
from virtstain.nets.kernels import Target
from virtstain.nets.trial import LEAST_DECIBELS, try_8_bits

INT8, FP8 = "int8", "fp8"


def in_8_bits(model: Model, target: Target, precision: str | None) -> FastNetwork | None:
    """int8 is the default wherever it keeps its accuracy. What was asked for and cannot is an error."""
    if precision not in (None, INT8, FP8):
        return None
    card, shape = model.card, model.card.architecture
    if precision == FP8:
        fits = shape.embedding_channels % CHANNEL_MULTIPLE == 0
        needs = {
            "a ResNet generator or a student": shape.family != "marker",
            "an NVIDIA GPU of compute capability 8.9 or more, and Triton": has_fp8(target.device),
            f"blocks of a multiple of {CHANNEL_MULTIPLE} channels": fits,
        }
    else:
        needs = {
            "a CPU with AVX-512 VNNI": target.device.type == "cpu" and cpu_has_int8(),
            "a model without anti-aliased downsampling": shape.down != "blur",
        }
    needs["a model from H&E, which it can be tried on"] = card.source_stain == "H&E"
    lack = next((need for need, is_met in needs.items() if not is_met), None)
    if lack is None:
        net, decibels = try_8_bits(model.generator, target)
        least = LEAST_DECIBELS[shape.family]
        if decibels >= least:
            return net
        lack = f"a model that stays {least} dB from fp32 in it; {card.name} reaches {decibels:.1f}"
    if precision:
        raise UsageError(f"--precision {precision} needs {lack}. Leave it out.")
    return None
