"""In every script, the networks see an image of any size, and no observation is scaled up without bound."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from scripts import DAGGER, DREAMER, DREAMER_V3, FLAT, NATURE, PLANET, TDMPC2, only
from torch import nn
from torch.utils._pytree import tree_map


def encoder_of(script, space):
    """From a raw image to the function that encodes it. Diffusion Policy's is tested with that script."""
    module, args = script.module, script.args("--cnn-depth 4")
    if script in (NATURE, TDMPC2):
        encoder = module.Encoder(space, args)
        frames = args.image_frames if script is TDMPC2 else None
        return encoder.prepare, lambda rows: encoder(stacked(rows, frames))
    if script is DAGGER:
        encoder = module.ImageEncoder(space, args)
        encoder.moments.fit(torch.tensor([0.0, 255]))
        return encoder.prepare, encoder
    codec = module.ImageCodec(space, 4, args)
    codec.moments.var.fill_(128**2)
    return codec.prepare, codec.encode


def stacked(rows, frames):
    return tree_map(lambda x: x[:, None].expand(-1, frames, -1, -1, -1), rows) if frames else rows


@only([DAGGER, DREAMER, DREAMER_V3, NATURE, PLANET, TDMPC2])
@pytest.mark.parametrize("sides", [(2, 2), (5, 37), (16, 16)])
def test_an_encoder_sees_a_small_image(script, sides):
    prepare, encode = encoder_of(script, Box(0, 255, (*sides, 3), np.uint8))
    images = torch.zeros(2, *sides, 3, dtype=torch.uint8)
    images[0, :, : sides[1] // 2] = images[1, :, sides[1] // 2 :] = 255  # alike, but for where they are bright
    left, right = encode(torch.vmap(prepare)(images))
    assert (left - right).abs().max() > 1e-4


@only(FLAT)
def test_an_entry_far_outside_its_spread_reaches_no_layer_at_that_size(script, spy):
    script.train("--total-timesteps 20 --eval-every 0 --eval-episodes 1")
    spy.at_step = {len(spy.actions) + step: lambda: {"obs": np.array([1, 1e9])} for step in range(1, 6)}
    sizes = []

    def watch(module, inputs):
        if isinstance(module, nn.Linear):
            sizes.append(inputs[0].abs().max().item())

    with nn.modules.module.register_module_forward_pre_hook(watch):
        script.cli("--evaluate run/last.pt --device cpu")
    assert max(sizes) < 1000  # most clip at 10, and two take a logarithm
