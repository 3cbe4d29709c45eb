"""A model of the marker family in its plain form: the definition that the fast form is tested against."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from virtstain.nets.architecture import COLOUR_FEATURES, INPUT_FAULTS, Architecture
from virtstain.nets.marker import painting
from virtstain.nets.marker.painting import Shares
from virtstain.nets.marker.pyramid import OUTPUT_STRIDE, FeaturePyramid, enlarge_to
from virtstain.nets.pixels import from_levels, to_levels
from virtstain.slides.provenance import CHROMOGENS, Colour

_PAINTER_WIDTH = 32
_CHECKER_WIDTH = 64
_FIRST_COEFFICIENTS = (7, -1.5, -1, -1.5, 0, 3, 0, 0)
"""Where a new painter starts: about right for an H&E of middling strength."""


class Painter(FeaturePyramid):
    """Finds nuclei and protein. It is not told where the marker is."""

    def __init__(self) -> None:
        super().__init__((_PAINTER_WIDTH,) * 3, 1, _PAINTER_WIDTH, painting.COEFFICIENTS)
        self.head.bias = nn.Parameter(torch.tensor(_FIRST_COEFFICIENTS))

    def separate(self, x: Tensor) -> tuple[Shares, Tensor]:
        """Of RGB in [-1, 1]. Also the embedding."""
        embedding = self.embed(x)
        levels, edge = to_levels(x).contiguous(), painting.SURROUND * OUTPUT_STRIDE
        below, right = (-side % OUTPUT_STRIDE for side in x.shape[2:])
        usual = painting.local_density(F.pad(levels, (edge, edge + right, edge, edge + below), "replicate"))
        maps = painting.linear_maps(self.read_out(embedding).contiguous(), usual)
        return painting.separate(
            painting.optical_density(levels), enlarge_to(maps, OUTPUT_STRIDE, x)
        ), embedding


class MarkerNetwork(nn.Module):
    """Maps RGB in [-1, 1] to RGB in [-1, 1], at any size."""

    dyes: Tensor
    """The optical densities of the counterstain and of the chromogen."""
    is_nuclear: Tensor
    """1 if the chromogen lies on nuclei, and 0 if on cytoplasm."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        width = architecture.width
        self.marker = FeaturePyramid(
            (width, 2 * width, 4 * width), architecture.blocks, max(width // 2, 1), 1
        )
        self.painter = Painter()
        self.input_check = nn.Sequential(
            nn.Linear(architecture.embedding_channels + COLOUR_FEATURES, _CHECKER_WIDTH),
            nn.ReLU(),
            nn.Linear(_CHECKER_WIDTH, 1 + len(INPUT_FAULTS)),
        )
        """Classifies a square's features as ordinary H&E, or as one of `INPUT_FAULTS`."""
        nn.init.zeros_(self.input_check.get_parameter("2.weight"))  # until it is trained, it doubts nothing
        self.register_buffer("dyes", _dyes(CHROMOGENS["dab"].rgb))
        self.register_buffer("is_nuclear", torch.zeros(()))

    def choose_chromogen(self, colour: Colour, is_nuclear: bool) -> None:
        self.dyes.copy_(_dyes(colour))
        self.is_nuclear.fill_(is_nuclear)

    def logits(self, x: Tensor) -> Tensor:
        """(N, H, W): the log odds that each pixel carries the marker."""
        return enlarge_to(self.marker(x), OUTPUT_STRIDE, x)[:, 0]

    def paint(self, x: Tensor, shares: Shares, probability: Tensor) -> Tensor:
        density = painting.optical_density(to_levels(x))
        strength = painting.marker_strength(probability)
        amounts = painting.dye_amounts(shares, strength, density, bool(self.is_nuclear))
        return from_levels(painting.transmitted(amounts, self.dyes))

    def encode(self, x: Tensor) -> Tensor:
        """The embedding: the marker branch's last stage."""
        return self.marker.encoder(x)[2]

    def forward(self, x: Tensor) -> Tensor:
        return self.paint(x, self.painter.separate(x)[0], self.logits(x).sigmoid())


def _dyes(chromogen: Colour) -> Tensor:
    density = painting.optical_density(torch.tensor(chromogen, dtype=torch.float32))
    return torch.stack((torch.tensor(painting.COUNTERSTAIN), 1.08 * F.normalize(density, dim=0)))
