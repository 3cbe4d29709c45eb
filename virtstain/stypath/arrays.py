"""Images as callers hold them: arrays with channels last, or tensors with channels first."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from virtstain.errors import UsageError
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.slides.readers.base import Pixels
from virtstain.stypath.backbone import Backbone, load_backbone
from virtstain.stypath.images import LEAST_SIDE
from virtstain.stypath.options import StyleOptions
from virtstain.stypath.stylist import Stylist

Images = TypeVar("Images", NDArray[Any], Tensor)


def style_transfer(
    content: Images,
    style: NDArray[Any] | Tensor,
    options: StyleOptions | None = None,
    *,
    backbone: Backbone | None = None,
) -> Images:
    """`content` in the colours and texture of `style`, with its own type, shape, dtype and device.

    Each is an image or a batch: arrays (..., H, W, 3) or tensors (..., 3, H, W), uint8 or floats in [0, 1].
    One style serves a whole batch. A `backbone` from `load_backbone` saves loading it for every call.
    """
    options = options or StyleOptions()
    contents, styles = as_batch(content, "content"), as_batch(style, "style")
    if len(styles) not in (1, len(contents)):
        raise UsageError(f"There are {len(styles)} styles for {len(contents)} images. Give one, or one each.")
    styled = torch.empty_like(contents)

    def load(number: int) -> tuple[Tensor, Tensor]:
        return to_unit(contents[number]), to_unit(styles[number % len(styles)])

    def save(number: int, image: Tensor) -> None:
        with torch.inference_mode():  # the caller may be in that mode, and then `styled` needs it
            styled[number] = image if styled.is_floating_point() else _to_bytes(image).permute(2, 0, 1)

    stylist = Stylist(backbone or load_backbone(options.backbone), options)
    shapes = [(contents.shape[2], contents.shape[3])] * len(contents)
    stylist.run(shapes, load, save, share_cores=True)
    if isinstance(content, Tensor):
        return styled.reshape(content.shape).to(content.device)
    return styled.permute(0, 2, 3, 1).reshape(content.shape).numpy()


def as_batch(images: NDArray[Any] | Tensor, name: str) -> Tensor:
    """Checked, as (N, 3, H, W) on the CPU, in their own dtype."""
    is_tensor = isinstance(images, Tensor)
    batch = images.detach().cpu() if isinstance(images, Tensor) else torch.from_numpy(np.array(images))
    if batch.ndim not in (3, 4) or batch.shape[-3 if is_tensor else -1] != 3:
        raise UsageError(
            f"The {name} has shape {tuple(batch.shape)}. Give RGB, as an array of (H, W, 3) or (N, H, W, 3), "
            "or a tensor of (3, H, W) or (N, 3, H, W)."
        )
    batch = batch if is_tensor else batch.movedim(-1, -3)
    if min(batch.shape[-2:]) < LEAST_SIDE:
        raise UsageError(f"The {name} has a side under {LEAST_SIDE} px. Give larger images.")
    if batch.dtype != torch.uint8 and not (batch.is_floating_point() and ((batch >= 0) & (batch <= 1)).all()):
        raise UsageError(f"The {name} is neither uint8 nor floats in [0, 1]. Undo any normalisation first.")
    return batch if batch.ndim == 4 else batch[None]


def to_unit(image: Tensor | Pixels) -> Tensor:
    """One image of `as_batch`, or an array of pixels, as float32 (3, H, W) in [0, 1]."""
    if isinstance(image, Tensor) and image.is_floating_point():
        return image.float()
    pixels = image.permute(1, 2, 0) if isinstance(image, Tensor) else torch.tensor(image)
    return to_input(pixels[None])[0].add_(1).div_(2).clamp_(0, 1)


def from_unit(image: Tensor) -> Pixels:
    return _to_bytes(image).contiguous().numpy()


def _to_bytes(image: Tensor) -> Tensor:
    return to_pixels(2 * image[None].clamp(0, 1) - 1)[0]
