"""With weights from the model hub, which are 0.6 GB: run only with the test data."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import virtstain
from benchmarks.stypath_reference import PlainLoss, colour_gap, structure_kept, transfer_alone
from virtstain.nets import imagenet
from virtstain.nets.densenet import DenseNet
from virtstain.stypath import pretrained
from virtstain.stypath.arrays import from_unit, to_unit
from virtstain.stypath.dataset import list_dataset
from virtstain.stypath.images import read_image


def served(load):
    try:
        return load()
    except imagenet.NotServed as error:
        pytest.skip(str(error))


def test_real_tiles_take_the_other_centres_colour_and_keep_their_structure(shared):
    backbone = served(lambda: virtstain.load_backbone(notify=print))
    dataset = list_dataset(shared / "data/tiles/panda-gleason", virtstain.AugmentOptions())
    assert (len(dataset.samples), dataset.grouped_by) == (1097, "group")
    first, second = (
        [
            read_image(s.path)[104:152, 104:152]
            for s in [s for s in dataset.samples if centre in s.extras][::200]
        ]
        for centre in ("karolinska", "radboud")
    )
    gains = []
    for content, style in (first[0], second[0]), (second[1], first[1]), (first[2], second[1]):
        made = virtstain.style_transfer(content, style, backbone=backbone)
        assert colour_gap(made, style) < 0.7 * colour_gap(content, style)
        loss = PlainLoss(backbone).of(to_unit(content), to_unit(style))
        alone = transfer_alone(loss, to_unit(content))
        assert loss(to_unit(made)) < 1.05 * loss(alone)
        assert structure_kept(made, content) > 0.65
        gains.append(structure_kept(made, content) - structure_kept(from_unit(alone), content))
    # The two optimisers reach other images of equal loss, so one pair may keep 0.03 less structure and the
    # next 0.02 more. Rounding moves each by 0.005. A real loss would show in the mean.
    assert min(gains) > -0.045
    assert np.mean(gains) > -0.01


@pytest.mark.usefixtures("shared")
def test_densenet_121_gives_the_logits_of_timm():
    network = DenseNet(1000, 0.1).eval()
    network.load_state_dict(load_file(served(lambda: imagenet.download(pretrained.HUB, ""))))
    with torch.no_grad():
        logits = network(torch.sin(torch.arange(3 * 67 * 75.0).view(1, 3, 67, 75) ** 1.1 / 50))
    by_timm = [0.33551, -1.04746, -1.60234, -1.16247, -3.13774, 1.30347, 1.71322, 1.21613]  # version 1.0.32
    assert logits[0, ::125].numpy() == pytest.approx(np.array(by_timm), abs=2e-3)
    card = pretrained.load_pretrained(virtstain.ExperimentOptions(), ("a", "b")).card
    assert (card.blocks, card.growth, card.dropout, card.size) == ((6, 12, 24, 16), 32, 0.1, 256)
