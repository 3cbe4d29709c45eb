import json
import os

import pytest
import torch
from torch import nn

import virtstain
from tests.helpers import plain, tissue, worst
from virtstain.errors import ModelError, OutputError
from virtstain.modelstore.checkpoints import find_checkpoint, read_checkpoint


class Block(nn.Module):
    def __init__(self, norm, bias, dropout):
        super().__init__()
        halves = [[nn.ReflectionPad2d(1), nn.Conv2d(16, 16, 3, bias=bias), norm(16)] for _ in range(2)]
        self.conv_block = nn.Sequential(*halves[0], nn.ReLU(), *[nn.Dropout()] * dropout, *halves[1])

    def forward(self, x):
        return x + self.conv_block(x)


def research_generator(norm=nn.InstanceNorm2d, bias=True, dropout=False):
    """A generator with the layer numbering of CycleGAN's checkpoints."""
    torch.manual_seed(1)
    convs = [nn.Conv2d(3, 4, 7, bias=bias), *(nn.Conv2d(n, 2 * n, 3, 2, 1, bias=bias) for n in (4, 8))]
    convs += [nn.ConvTranspose2d(2 * n, n, 3, 2, 1, 1, bias=bias) for n in (8, 4)]
    units = [layer for conv in convs for layer in (conv, norm(conv.out_channels), nn.ReLU())]
    blocks = [Block(norm, bias, dropout) for _ in range(3)]
    pad, net = nn.ReflectionPad2d(3), nn.Sequential()
    net.model = nn.Sequential(pad, *units[:9], *blocks, *units[9:], pad, nn.Conv2d(4, 3, 7), nn.Tanh())
    net(torch.randn(2, 3, 16, 16))  # moves running statistics off their defaults
    return net.eval()


def saved(path, state):
    torch.save(state, path)
    return path


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize(
    ("norm", "kind"), [(nn.InstanceNorm2d, "instance"), (nn.BatchNorm2d, "fixed"), (nn.Identity, "none")]
)
def test_import_needs_no_architecture_flags(tmp_path, norm, kind, prefix, dropout):
    original = research_generator(norm, bias=kind == "instance", dropout=dropout)
    path = saved(tmp_path / "g.pth", {prefix + key: value for key, value in original.state_dict().items()})
    card = virtstain.import_model(path, tmp_path / "model", virtstain.ModelFacts(mpp=0.5))
    assert (card.architecture.norm, card.architecture.blocks, card.mpp) == (kind, 3, 0.5)
    imported = virtstain.load_model(tmp_path / "model").generator
    assert worst(plain(imported, tissue(52, 40)), plain(original, tissue(52, 40))) <= 1


def test_old_running_statistics_are_dropped(tmp_path):
    old = research_generator(lambda n: nn.InstanceNorm2d(n, track_running_stats=True))
    imported = read_checkpoint(saved(tmp_path / "g.pth", old.state_dict()))
    assert worst(plain(imported, tissue(52, 40)), plain(research_generator(), tissue(52, 40))) <= 1


def test_a_runs_folder_gives_its_latest_a_to_b_generator(tmp_path):
    for name in ("5_net_G_A", "10_net_G_A", "15_net_G_B", "15_net_D_A"):
        (tmp_path / f"{name}.pth").touch()
    assert find_checkpoint(tmp_path).name == "10_net_G_A.pth"
    (tmp_path / "latest_net_G_A.pth").touch()
    assert find_checkpoint(tmp_path).name == "latest_net_G_A.pth"


def test_every_known_layout_is_recognised(shared, tmp_path):
    for name, shapes in json.loads((shared / "golden/checkpoint-layouts.json").read_text()).items():
        state = {key: torch.ones(()).expand(shape) for key, shape in shapes.items()}
        for key in (key for key in state if key.endswith("filt")):
            line = torch.tensor([1.0, 2, 1] if shapes[key][-1] == 3 else [1.0, 3, 3, 1])
            state[key] = state[key] * torch.outer(line, line) / 16
        path = saved(tmp_path / "g.pth", state)
        if "resnet" not in name:
            with pytest.raises(ModelError, match="U-Net" if "unet" in name else "URUST"):
                read_checkpoint(path)
            continue
        found, words = read_checkpoint(path).architecture, name.split("_")
        blurs = words[0] != "junyanz"
        assert f"resnet{found.blocks}" == words[1]
        assert found.norm == {"batch": "fixed", "none": "none"}.get(words[2], "instance")
        assert (found.down == "blur") == (blurs and "noaa" not in words)
        assert (found.up == "blur") == (blurs and "noaaup" not in words)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ModelError, match="would run code"):
        read_checkpoint(saved(tmp_path / "g.pth", {"model.1.weight": Trap()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.1.weight": torch.full((4, 3, 7, 7), torch.nan)}, "not finite"),
        ({"model.1.weight": torch.ones(4, 1, 7, 7)}, "1-to-3 channel"),
        ({"model.1.weight": torch.ones(4, 3, 4, 4)}, "discriminator"),
        ({"model.4.weight": torch.ones(9, 4, 3, 3)}, "do not fit"),
        ({"model.4.weight": torch.ones(()).expand(10**5, 10**5, 3, 3)}, "over a billion"),
        ({"model.4.weight": torch.ones(8, 4, 3, 3, dtype=torch.cfloat)}, "no real values"),
        ({"model.4.weight": torch.ones(8, 4, 3, 3, device="meta")}, "fit no layer"),
        ({"epoch": 3}, "other than one network"),
    ],
)
def test_wrong_checkpoints_are_refused_by_cause(tmp_path, change, cause):
    with pytest.raises(ModelError, match=cause):
        read_checkpoint(saved(tmp_path / "g.pth", research_generator().state_dict() | change))


def test_a_changed_byte_in_the_weights_is_found(tmp_path):
    state = research_generator().state_dict()
    path, weights = saved(tmp_path / "g.pth", state), state["model.1.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[4:] + weights[:4]))
    with pytest.raises(ModelError, match=r"damaged .*checksum"):
        read_checkpoint(path)


def test_the_format_before_zip_is_read(tmp_path):
    torch.save(research_generator().state_dict(), tmp_path / "g.pth", _use_new_zipfile_serialization=False)
    assert read_checkpoint(tmp_path / "g.pth").architecture.blocks == 3


def test_import_never_replaces_a_users_folder(tmp_path):
    path = saved(tmp_path / "latest_net_G_A.pth", research_generator().state_dict())
    with pytest.raises(OutputError, match="never replaced"):
        virtstain.import_model(tmp_path, tmp_path, virtstain.ModelFacts(mpp=1), overwrite=True)
    virtstain.import_model(path, tmp_path / "m", virtstain.ModelFacts(mpp=1))
    with pytest.raises(OutputError, match="--overwrite"):
        virtstain.import_model(path, tmp_path / "m", virtstain.ModelFacts(mpp=2))
    virtstain.import_model(path, tmp_path / "m", virtstain.ModelFacts(mpp=2), overwrite=True)
    assert virtstain.load_model(tmp_path / "m").card.mpp == 2
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["latest_net_G_A.pth", "m"]
