"""The colour that a model gives to bare glass, into which skipped areas fade."""

from collections.abc import Sequence

import numpy as np
import torch

from virtstain.nets.families import Network
from virtstain.nets.pixels import to_input, to_pixels
from virtstain.slides.provenance import Colour
from virtstain.slides.readers.base import Pixels

_SIDE = 256


@torch.inference_mode()
def glass_response(network: Network, tissue: Sequence[Pixels], glass: Colour) -> Colour:
    """What the network makes of `glass` that lies beside each piece of `tissue`."""
    samples = []
    for piece in tissue:
        tile = np.pad(piece, ((0, _SIDE), (0, _SIDE), (0, 0)), "reflect")[:_SIDE, :_SIDE]
        tile[:, 128:] = glass
        samples.append(to_pixels(network(to_input(torch.from_numpy(tile)[None])))[0].numpy()[:, 152:200])
    # With instance norm the colour depends on the tissue, which can only tint it.
    red, green, blue = max(np.median(samples, axis=(1, 2)).astype(int).tolist(), key=sum)
    return red, green, blue
