"""Diffusion Policy: imitation by denoising a chunk of future actions, given the latest observations.

    python diffusion_policy.py                               # two good routes round an obstacle
    python diffusion_policy.py --env folio_envs:PushT-v0 --dataset pusht/pusht_cchi_v7_replay.zarr

Paper: Chi et al., Diffusion Policy: Visuomotor Policy Learning via Action Diffusion, RSS 2023,
https://arxiv.org/abs/2303.04137. Departures from it (docs/diffusion_policy.md has the reasons):
- A small MLP, a short schedule and flow matching. `--preset paper` has the authors' U-Net and DDPM.
- Inputs and actions are standardised, and earlier observations enter as differences from the latest.
- The horizons, and whether actions are offsets from a position, follow from the data. Padding has no loss.
- A new chunk is a sample that keeps to the route of the last one, and starts where that left off.

The file reads: diffusion, flow matching, denoisers, image encoder, joins, policy, update, loop. The data follow.
Shapes: B windows, O observed steps, H predicted steps; V vector entries of an observation, A action, C condition.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn

import common
from common import Count, Fraction, FromTask, Layers, NonNegative, Positive, Size, Whole, require
from folio_envs.data import (
    Control,
    DataArgs,
    Episodes,
    Span,
    choose_env,
    entry_indices,
    make_env,
    open_demonstrations,
    split_episodes,
    weighted,
)

Inputs = list[Tensor]  # observations as the policy takes them: the vector, and then each image
Denoise = Callable[[Tensor, Tensor | float], Tensor]  # the network, given its observations: (x, step) -> (B, H, A)
Clip = Callable[[Tensor], Tensor]  # to the range of the demonstrated actions
KEYPOINTS = 32  # that the encoder finds in each image
IMAGE_FEATURES = 64  # that it makes of them


@dataclass
class Args(DataArgs, common.RunArgs):
    """Diffusion Policy, from demonstrations. Rerun a command to resume its run."""

    env: str = ""  # Gymnasium id, to score in; by default the dataset's own, or with no dataset folio_envs:TwoRoutes-v0
    num_demos: Whole = 0  # episodes to train on, with the rest held out; 0 is all, or 90% if there is no environment
    total_timesteps: Count = 10_000  # the budget, in updates
    preset: Literal["paper", "paper-images"] | None = None  # the authors' settings; other flags override it
    init: Path | None = None  # start from this checkpoint's weights, taking those that fit
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it
    eval_every: FromTask[Whole] = 5000  # updates between evaluations during training, which choose best.pt; 0 is none
    eval_episodes: Count = 100  # episodes per evaluation; the final one resets episode i with seed 1000 + i

    # Action chunks
    obs_horizon: Size = 2  # O, the latest observations that the policy sees
    horizon: FromTask[Size] = 16  # H, actions predicted, from the step of the oldest observation on
    action_horizon: FromTask[Size] = 8  # actions executed before it predicts again
    mask_padding: bool = True  # train on every observation, with no loss on the actions past an episode's end

    # Joining a new chunk to the last; none of these needs retraining
    candidates: FromTask[Count] = 8  # chunks sampled, to find one on the same route as the rest of the last
    fade: bool = True  # start it where the last one left off, and close that gap while it is executed
    delay: Whole = 0  # steps that sampling may take, during which the last chunk goes on

    # The generative model
    method: Literal["flow", "ddim", "ddpm", "regression"] = "flow"  # DDIM and DDPM are trained alike
    sampling_steps: Count = 10  # network calls per chunk, for flow matching and DDIM; DDPM takes all 100
    network: Literal["mlp", "unet"] = "mlp"  # a residual MLP, or the paper's 1-D U-Net
    units: Size = 192  # the MLP's width, or the U-Net's first, which doubles at each level
    layers: Layers = 3  # the MLP's residual blocks, or the U-Net's levels
    step_features: Size = 32  # the size of the diffusion step's embedding

    # Observations and actions
    scaling: Literal["standard", "limits"] = "standard"  # to mean 0 and deviation 1, or from the data's range to ±1
    obs_differences: bool = True  # give earlier observations as differences from the latest
    clip_obs: bool = True  # clip each entry to its range in the data, or one that barely varied could be huge
    relative_to: FromTask[tuple[str, ...]] = ()  # predict actions as offsets from this position: entries or indices
    relative_obs: FromTask[tuple[str, ...]] = ()  # entries that hold points, to be measured from that position too
    action_range: tuple[float, ...] = ()  # with no environment, the actions' lows and then highs; by default the data's

    # Images
    image_size: Size = 96  # longer image sides are shrunk to this
    scale_by_bounds: bool = True  # an image's scale is that of its declared bounds; without this, uint8's is 0 to 255
    crop: Fraction = 0.875  # the share of each side that is kept: anywhere in training, the centre when acting
    cnn_channels: tuple[Size, ...] = (16, 32, 64)  # of each of the ResNet's blocks
    smallest_map: Size = 3  # the ResNet stops halving its maps before their longer side would fall below this

    # Training
    batch_size: Whole = 0  # B, windows per update; 0 is 64 with images, and 256 otherwise
    lr: Positive = 2e-3  # AdamW's peak learning rate, which is annealed to 0 along a cosine
    warmup: Whole = 500  # updates over which it first rises
    weight_decay: NonNegative = 0.05  # AdamW's

    def fitted_defaults(self) -> dict[str, Any]:
        chosen = ("horizon", "action_horizon", "relative_to", "relative_obs")
        defaults = common.as_trained(self.init, "scale_by_bounds", "smallest_map", *chosen)
        if self.env:
            defaults |= common.protocol_defaults(self)
        return defaults


PAPER: dict[str, Any] = {
    "method": "ddpm", "network": "unet", "units": 256, "step_features": 256, "scaling": "limits", "lr": 1e-4,
    "cnn_channels": (64, 64, 128, 128, 256, 256, 512, 512), "obs_differences": False, "weight_decay": 1e-6,
    "total_timesteps": 210_000, "horizon": 16, "action_horizon": 8, "relative_to": (), "relative_obs": (),
    "mask_padding": False, "clip_obs": False, "candidates": 1, "fade": False,
}  # fmt: skip
PRESETS = {"paper": PAPER, "paper-images": PAPER | {"units": 512, "step_features": 128, "total_timesteps": 510_000}}


def task_defaults(episodes: Episodes, args: Args) -> dict[str, Any]:
    """A chunk runs open-loop, which suits slow actions and velocities. Forces need feedback at every step."""
    control = Control(episodes, split_episodes(episodes, args).training)
    slowness = min(control.autocorrelation(steps) for steps in range(1, 9))
    if slowness > 0.9 or control.sets_velocities():
        open_loop = 8
    elif slowness > 0.6:
        open_loop = 4
    else:
        open_loop = 1

    executed = args.action_horizon
    if args.is_undecided("action_horizon"):
        room = args.horizon - args.obs_horizon + 1 - args.delay
        executed = max(1, min(open_loop, room))
    needed = 4 * math.ceil((args.obs_horizon - 1 + args.delay + executed) / 4)  # the U-Net halves it twice
    defaults: dict[str, Any] = {"horizon": max(needed, 16) if executed > 1 else needed, "action_horizon": executed}
    defaults["candidates"] = 8 if executed > 1 and args.method != "regression" else 1
    if open_loop > 1 and args.is_undecided("relative_to") and (position := control.position()):
        defaults["relative_to"] = position
        if points := control.points():
            defaults["relative_obs"] = points
    if not args.env:  # an evaluation plays no episodes, so it is cheap
        defaults["eval_every"] = 1000
    return defaults


# ---- The paper's diffusion: its loss, entry by entry, and two samplers from noise x to a chunk of actions ----


def cosine_schedule(steps: int) -> list[float]:
    """β_k = min(0.999, 1 - f((k + 1) / K) / f(k / K)), where f(u) = cos²((u + 0.008) / 1.008 · π / 2)."""
    f = [math.cos((k / steps + 0.008) / 1.008 * math.pi / 2) ** 2 for k in range(steps + 1)]
    return [min(0.999, 1 - after / before) for before, after in pairwise(f)]


K = 100  # diffusion steps
BETA = cosine_schedule(K)
ALPHA_BAR = [math.prod(1 - beta for beta in BETA[: k + 1]) for k in range(K)]  # ᾱ_k, the signal's share of x_k


@functools.cache
def alpha_bars(device: torch.device) -> Tensor:
    return torch.tensor(ALPHA_BAR, device=device)


def diffusion_loss(denoise: Denoise, actions: Tensor) -> Tensor:
    """|ε(x_k, k) - e|², where x_k = √ᾱ_k a + √(1 - ᾱ_k) e, with k uniform and e standard normal."""
    k = torch.randint(K, (len(actions),), device=actions.device)
    noise = torch.randn_like(actions)
    alpha_bar = alpha_bars(actions.device)[k, None, None]
    noisy = alpha_bar.sqrt() * actions + (1 - alpha_bar).sqrt() * noise
    return F.mse_loss(denoise(noisy, k), noise, reduction="none")


def clean_estimate(x: Tensor, noise: Tensor, k: int) -> Tensor:
    """â = (x_k - √(1 - ᾱ_k) ε) / √ᾱ_k"""
    return (x - math.sqrt(1 - ALPHA_BAR[k]) * noise) / math.sqrt(ALPHA_BAR[k])


def ddpm(denoise: Denoise, x: Tensor, clip: Clip) -> Tensor:
    """Each step draws from the Gaussian posterior q(x_{k-1} | x_k, â). At k = 0 that is â itself."""
    for k in reversed(range(K)):
        clean = clip(clean_estimate(x, denoise(x, k), k))
        beta = BETA[k]
        now = ALPHA_BAR[k]
        lower = ALPHA_BAR[k - 1] if k > 0 else 1.0  # ᾱ at the next, lower level of noise
        mean = (math.sqrt(lower) * beta * clean + math.sqrt(1 - beta) * (1 - lower) * x) / (1 - now)
        std = math.sqrt(beta * (1 - lower) / (1 - now))
        x = mean + std * common.noise(torch.randn, x)
    return x


def ddim(denoise: Denoise, x: Tensor, clip: Clip, steps: int) -> Tensor:
    """Each step mixes â with the predicted noise again, at a lower level. Nothing new is drawn."""
    stride = K // steps
    for k in reversed(range(0, steps * stride, stride)):
        noise = denoise(x, k)
        clean = clip(clean_estimate(x, noise, k))
        lower = ALPHA_BAR[k - stride] if k > 0 else 1.0
        x = math.sqrt(lower) * clean + math.sqrt(1 - lower) * noise
    return x


# ---- Two other methods on the same network: flow matching, which is the default, and regression ----


def flow_loss(denoise: Denoise, actions: Tensor) -> Tensor:
    """|v(x_t, t) - (a - e)|², where x_t = t a + (1 - t) e, with t uniform. The network is told K t."""
    t = torch.rand_like(actions[:, 0, 0])
    noise = torch.randn_like(actions)
    noisy = torch.lerp(noise, actions, t[:, None, None])
    return F.mse_loss(denoise(noisy, K * t), actions - noise, reduction="none")


def euler(denoise: Denoise, x: Tensor, clip: Clip, steps: int) -> Tensor:
    """Follow the flow dx/dt = v(x, t) from t = 0 to 1."""
    for step in range(steps):
        x = x + denoise(x, K * step / steps) / steps
    return clip(x)


def regression_loss(denoise: Denoise, actions: Tensor) -> Tensor:
    """The baseline: with no noise to tell them apart, it learns the mean of all the demonstrated routes."""
    return F.mse_loss(denoise(torch.zeros_like(actions), 0), actions, reduction="none")


LOSSES = {"ddpm": diffusion_loss, "ddim": diffusion_loss, "flow": flow_loss, "regression": regression_loss}


def sample(denoise: Denoise, zeros: Tensor, clip: Clip, args: Args) -> Tensor:
    """Chunks shaped like `zeros`, by --method."""
    if args.method == "regression":
        return clip(denoise(zeros, 0))
    x = common.noise(torch.randn, zeros)
    if args.method == "ddpm":
        return ddpm(denoise, x, clip)
    if args.method == "ddim":
        return ddim(denoise, x, clip, args.sampling_steps)
    return euler(denoise, x, clip, args.sampling_steps)


# ---- The denoisers: noisy chunks (B, H, A) and a condition (B, C) -> (B, H, A) ----


class StepEmbedding(nn.Module):
    """Sines and cosines of the diffusion step, through an MLP. One step, or one for each window."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(10_000 ** -torch.linspace(0, 1, math.ceil(size / 2)), persistent=False)
        self.net = nn.Sequential(nn.Linear(2 * len(self.frequencies), 4 * size), nn.Mish(), nn.Linear(4 * size, size))

    def forward(self, k: Tensor | float) -> Tensor:
        if isinstance(k, Tensor):
            k = k[:, None]
        angles = k * self.frequencies
        return self.net(torch.cat([angles.sin(), angles.cos()], -1))


class ResidualMLP(nn.Module):
    def __init__(self, action_size: int, condition_size: int, args: Args) -> None:
        super().__init__()
        chunk_size = args.horizon * action_size
        units = args.units
        self.first = nn.Linear(chunk_size + condition_size, units)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(units), nn.Linear(units, 2 * units), nn.GELU(), nn.Linear(2 * units, units))
            for _ in range(args.layers)
        )
        self.last = nn.Sequential(nn.LayerNorm(units), nn.Linear(units, chunk_size))

    def forward(self, noisy: Tensor, condition: Tensor) -> Tensor:
        x = self.first(torch.cat([noisy.flatten(1), condition], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x).view_as(noisy)


def conv_unit(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish())


class FiLMBlock(nn.Module):
    """A residual block whose channels the condition scales and shifts (feature-wise linear modulation)."""

    def __init__(self, inputs: int, outputs: int, condition_size: int) -> None:
        super().__init__()
        self.first = conv_unit(inputs, outputs)
        self.second = conv_unit(outputs, outputs)
        self.film = nn.Sequential(nn.Mish(), nn.Linear(condition_size, 2 * outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[..., None].chunk(2, 1)
        return self.second(scale * self.first(x) + shift) + self.skip(x)


class UNet(nn.Module):
    """Convolutions along time, with the action's dimensions as channels. Each level halves the length."""

    def __init__(self, action_size: int, condition_size: int, args: Args) -> None:
        super().__init__()
        widths = [args.units * 2**level for level in range(args.layers)]
        falling = list(pairwise([action_size, *widths]))  # the channels into and out of each level
        rising = list(pairwise(reversed(widths)))

        def level(inputs: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                [FiLMBlock(inputs, outputs, condition_size), FiLMBlock(outputs, outputs, condition_size)]
            )

        self.down = nn.ModuleList(level(inputs, outputs) for inputs, outputs in falling)
        self.halve = nn.ModuleList(nn.Conv1d(width, width, 3, 2, 1) for width in widths[:-1])
        self.halve.append(nn.Identity())  # the lowest level keeps its length
        self.middle = level(widths[-1], widths[-1])
        self.up = nn.ModuleList(level(2 * wide, narrow) for wide, narrow in rising)
        self.double_length = nn.ModuleList(nn.ConvTranspose1d(narrow, narrow, 4, 2, 1) for _, narrow in rising)
        self.last = nn.Sequential(conv_unit(widths[0], widths[0]), nn.Conv1d(widths[0], action_size, 1))

    def forward(self, noisy: Tensor, condition: Tensor) -> Tensor:
        def through(blocks: Any, x: Tensor) -> Tensor:
            for block in blocks:
                x = block(x, condition)
            return x

        x = noisy.mT  # (B, A, H)
        skips = []
        for blocks, halve in zip(self.down, self.halve, strict=True):
            x = through(blocks, x)
            skips.append(x)
            x = halve(x)

        x = through(self.middle, x)
        for blocks, double in zip(self.up, self.double_length, strict=True):  # as the authors', it leaves one skip
            x = through(blocks, torch.cat([x, skips.pop()], 1))
            x = double(x)
        return self.last(x).mT


# ---- The image encoder ----


def spatial_softmax(maps: Tensor) -> Tensor:
    """Each map's expected x and y under a softmax over its positions, from -1 to 1. (B, maps, h, w) -> (B, maps, 2)"""
    weights = maps.float().flatten(2).softmax(-1).view_as(maps)
    y, x = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:])
    return torch.stack([(weights.sum(2) * x).sum(-1), (weights.sum(3) * y).sum(-1)], -1)


def crop(images: Tensor, share: float, at_random: bool) -> Tensor:
    """Each image at a place of its own, or all at the centre. (B, channels, height, width)"""
    height, width = (max(1, round(share * side)) for side in images.shape[2:])
    crops = images.unfold(2, height, 1).unfold(3, width, 1)  # a view: (B, channels, tops, lefts, height, width)
    count, _, tops, lefts = crops.shape[:4]
    if not at_random:
        return crops[:, :, tops // 2, lefts // 2]
    top = torch.randint(tops, (count,), device=images.device)
    left = torch.randint(lefts, (count,), device=images.device)
    return crops[torch.arange(count, device=images.device), :, top, left]


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    """GroupNorm stands in for BatchNorm, whose running statistics would not suit the averaged weights."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    groups = outputs // 16 if outputs % 16 == 0 else 1
    return nn.Sequential(conv, nn.GroupNorm(groups, outputs))


class ResNetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = normed_conv(inputs, outputs, 3, stride)
        self.second = normed_conv(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if inputs == outputs else normed_conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


def narrow_range(space: Box) -> tuple[int, int] | None:
    """The bounds of a uint8 image that uses less than 0 to 255, such as planes of 0s and 1s."""
    if space.dtype != "uint8":
        return None
    low, high = int(space.low.min()), int(space.high.max())
    return (low, high) if 0 < high - low < 255 else None


class Shrink:
    """A camera's image as the policy takes it: (channels, height, width), shrunk, and still uint8 if it was.

    A recording's images pass through this as they are read, and a live camera's when the policy acts.
    """

    def __init__(self, space: Box, args: Args) -> None:
        frames, channels, height, width = common.as_frames(torch.empty(space.shape)).shape
        self.channels = frames * channels
        self.size = (min(height, args.image_size), min(width, args.image_size))
        self.stretched = narrow_range(space) if args.scale_by_bounds else None  # becomes 0 to 255

    def __call__(self, image: Tensor) -> Tensor:
        frames = common.as_frames(image)
        if self.stretched:
            low, high = self.stretched
            frames = ((frames.float() - low) * (255 / (high - low))).round().clamp(0, 255)
        if frames.shape[2:] != self.size:
            frames = F.adaptive_avg_pool2d(frames.float(), self.size)
        return frames.flatten(0, 1).to(image.dtype)


class ImageEncoder(nn.Module):
    """A ResNet that ends in keypoints. Stacked frames are channels."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        self.shrink = Shrink(space, args)
        self.share = args.crop

        # The sides halve twice in the stem, and wherever the channels change. A 1 x 1 map has constant keypoints.
        side = round(args.crop * max(self.shrink.size))
        strides = (2 if math.ceil(side / 2**halvings) >= args.smallest_map else 1 for halvings in range(1, 99))

        depths = args.cnn_channels
        stem = [normed_conv(self.shrink.channels, depths[0], 7, next(strides)), nn.ReLU()]
        stem.append(nn.MaxPool2d(3, 2, 1) if next(strides) == 2 else nn.Identity())
        blocks = []
        for inputs, outputs in pairwise([depths[0], *depths]):
            blocks.append(ResNetBlock(inputs, outputs, stride=1 if inputs == outputs else next(strides)))
        self.maps = nn.Sequential(*stem, *blocks, nn.Conv2d(depths[-1], KEYPOINTS, 1))
        self.last = nn.Linear(2 * KEYPOINTS, IMAGE_FEATURES)

    def forward(self, images: Tensor) -> Tensor:
        """(B, O, channels, height, width) -> (B, O, features)"""
        pixels = crop(images.flatten(0, 1), self.share, at_random=self.training)
        pixels = pixels.contiguous(memory_format=torch.channels_last)  # this layout is quicker on a CPU
        if pixels.dtype == torch.uint8:  # GroupNorm undoes any other scale
            pixels = pixels.float().div_(127.5).sub_(1)
        maps = self.maps(pixels)
        return self.last(spatial_softmax(maps).flatten(1)).unflatten(0, images.shape[:2])


# ---- Joining chunks, which the paper does not. `plan` is the last chunk, shifted to the same steps: (B, H, A) ----


def same_route(candidates: Tensor, plan: Tensor, scale: Tensor, args: Args) -> Tensor:
    """The first of N samples (B, N, H, A) that is at most twice as far from the plan as the nearest is.

    One on another route is passed over, and two are never mixed. Always taking the nearest would cling to a stale plan.
    """
    overlap = max(1, args.horizon - args.action_horizon)
    differences = (candidates - plan[:, None])[:, :, :overlap] / scale
    distances = differences.flatten(2).norm(dim=2)
    is_near = distances <= 2 * distances.amin(1, keepdim=True)
    first = is_near.float().argmax(1)
    return candidates[torch.arange(len(first), device=first.device), first]


def splice(chunk: Tensor, plan: Tensor, args: Args) -> Tensor:
    """The plan's actions stand while the chunk is computed. The gap at the last of them then fades out linearly."""
    settled = args.obs_horizon - 1 + args.delay
    if args.fade:
        gap = (plan - chunk)[:, max(0, settled - 1), None]
        steps_after = torch.arange(args.horizon, device=chunk.device) - (settled - 1)
        chunk = chunk + gap * (1 - steps_after[:, None] / args.action_horizon).clamp(min=0)
    return torch.cat([plan[:, :settled], chunk[:, settled:]], 1)


# ---- The policy ----


class Scaler(nn.Module):
    """Shifts and scales each dimension. A constant one is shifted to 0, and its rounding errors are not magnified."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.ones(shape))
        self.scale = nn.Buffer(torch.ones(shape))
        self.low = nn.Buffer(torch.ones(shape))  # the data's range, before scaling
        self.high = nn.Buffer(torch.ones(shape))

    def fit(self, rows: Tensor, scaling: str) -> None:
        low, high = rows.aminmax(dim=0)
        if scaling == "limits":
            centre = (high + low) / 2
            scale = (high - low) / 2
        else:
            centre = rows.mean(0)
            deviation = (rows - centre).square().mean(0).sqrt()
            scale = deviation.maximum((high - low) / 20)  # or a rare flicker would lie hundreds of deviations out
        varies = high - low > 1e-6 * centre.abs()
        scale = torch.where(varies, scale, centre.abs().clamp(min=1))
        self.load_state_dict({"centre": centre, "scale": scale, "low": low, "high": high})

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.scale

    def undo(self, scaled: Tensor) -> Tensor:
        return scaled * self.scale + self.centre

    def clip(self, scaled: Tensor) -> Tensor:
        return scaled.clamp(self(self.low), self(self.high))


class Policy(nn.Module):
    """A `history` has a row for each observed step: the raw vector, and then the images' features. (B, O, row)"""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.args = args
        self.bounds = common.BoxActions(common.action_box(action_space))
        self.action_size = self.bounds.size

        self.images: dict[str, Box] = {}
        self.vector_size = 0
        for name, space in sorted(common.by_name(observation_space).items()):
            if isinstance(space, Box) and common.is_image(space):
                self.images[name] = space
            else:
                self.vector_size += common.vector_size(space)
        history_size = args.obs_horizon * (self.vector_size + IMAGE_FEATURES * len(self.images))
        self.state_sizes = [1, history_size, args.horizon * self.action_size]  # the parts of `act`'s state

        # Places in the vector: of the position that actions are measured from, and of the other points that are too.
        self.origin = nn.Buffer(entry_indices(observation_space, args.relative_to), persistent=False)
        self.points = nn.Buffer(entry_indices(observation_space, args.relative_obs), persistent=False)
        if args.relative_to or args.relative_obs:
            point = f"of {self.action_size} numbers, as an action has"
            require(len(self.origin) == self.action_size, f"--relative-to must name one point {point}.")
            require(len(self.points) % self.action_size == 0, f"--relative-obs must name whole points, each {point}.")

        self.obs_scaler = Scaler(args.obs_horizon, self.vector_size)
        self.action_scaler = Scaler(self.action_size)
        self.encoders: Any = nn.ModuleList(ImageEncoder(space, args) for space in self.images.values())
        self.step_embedding = StepEmbedding(args.step_features)
        denoiser = ResidualMLP if args.network == "mlp" else UNet
        self.denoiser = denoiser(self.action_size, args.step_features + history_size, args)

    def split(self, obs: Any) -> Inputs:
        """One observation, with its images as they are."""
        entries = common.by_name(obs)
        images = [entries.pop(name) for name in self.images]
        vector = common.flat(entries) if entries else torch.zeros(0)
        return [vector, *images]

    def prepare(self, obs: Any) -> Inputs:
        """One observation, on the CPU: MPS can shrink an image only by a whole factor."""
        vector, *images = self.split(obs)
        return [vector, *(encoder.shrink(image) for encoder, image in zip(self.encoders, images, strict=True))]

    def encode(self, inputs: Inputs) -> Tensor:
        vectors, *images = inputs
        features = [encoder(image) for encoder, image in zip(self.encoders, images, strict=True)]
        return torch.cat([vectors, *features], -1)

    def reframe(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors as the network sees them, before scaling, and the actions' origin. -> (B, O, V), (B, 1, A)"""
        seen = vectors
        latest = vectors[:, -1:]
        origin = latest[..., self.origin] if self.args.relative_to else vectors.new_zeros(self.action_size)
        if self.args.relative_obs:
            repeated = origin.tile(len(self.points) // self.action_size)
            seen = seen - torch.zeros_like(latest).index_copy(2, self.points, repeated)
        if self.args.obs_differences:
            seen = torch.cat([vectors[:, :-1] - latest, seen[:, -1:]], 1)
        return seen, origin

    def fit_scalers(self, vectors: Tensor, actions: Tensor) -> None:
        seen, origin = self.reframe(vectors)
        self.obs_scaler.fit(seen, self.args.scaling)
        self.action_scaler.fit((actions - origin).flatten(0, 1), self.args.scaling)

    def condition_on(self, history: Tensor) -> tuple[Denoise, Tensor]:
        """The observations are encoded once, however many denoising steps follow."""
        seen, origin = self.reframe(history[..., : self.vector_size])
        scaled = self.obs_scaler(seen)
        if self.args.clip_obs:
            scaled = self.obs_scaler.clip(scaled)
        features = torch.cat([scaled, history[..., self.vector_size :]], -1).flatten(1)

        def denoise(x: Tensor, k: Tensor | float) -> Tensor:
            step = self.step_embedding(k).expand(len(x), -1)
            return self.denoiser(x, torch.cat([step, features], 1))

        return denoise, origin

    def sample_chunks(self, history: Tensor) -> Tensor:
        """Actions in the environment's units, from the step of the oldest observation on. -> (B, H, A)"""
        denoise, origin = self.condition_on(history)
        zeros = history.new_zeros(len(history), self.args.horizon, self.action_size)
        scaled = sample(denoise, zeros, self.action_scaler.clip, self.args)
        chunk = self.action_scaler.undo(scaled) + origin
        return chunk.clamp(self.bounds.low, self.bounds.high)

    def predict(self, history: Tensor) -> Tensor:
        """The same from the present step on. -> (B, H - O + 1, A)"""
        return self.sample_chunks(history)[:, self.args.obs_horizon - 1 :]

    def replan(self, history: Tensor, plan: Tensor, at_reset: Tensor) -> Tensor:
        """A new chunk, joined to the plan unless there is none yet. -> (B, H, A)"""
        count = self.args.candidates
        candidates = self.sample_chunks(history.repeat_interleave(count, 0)).unflatten(0, (-1, count))
        chunk = same_route(candidates, plan, self.action_scaler.scale, self.args)
        joined = splice(chunk, plan, self.args).clamp(self.bounds.low, self.bounds.high)
        return torch.where(at_reset, candidates[:, 0], joined)

    def act(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Receding-horizon control, for episodes that began together. The plan's entry O - 1 is the present action."""
        used, history, plan = state.split(self.state_sizes, 1)  # how many of its actions are used: 0 only at a reset
        at_reset = used[..., None] == 0
        row = self.encode([x[:, None].to(state.device) for x in inputs])
        history = history.unflatten(1, (self.args.obs_horizon, -1))
        history = torch.cat([history[:, 1:], row], 1)
        history = torch.where(at_reset, row, history)  # the first observation is repeated
        plan = plan.unflatten(1, (self.args.horizon, -1))
        plan = torch.cat([plan[:, 1:], plan[:, -1:]], 1)

        def replan() -> Tensor:
            return self.replan(history, plan, at_reset).flatten().clone()

        used = used % self.args.action_horizon
        if torch.compiler.is_exporting():  # the program needs both branches
            plan = torch.cond(used[0, 0] == 0, replan, lambda: plan.flatten().clone()).view_as(plan)
        elif used[0, 0] == 0:
            plan = self.replan(history, plan, at_reset)

        action = plan[:, self.args.obs_horizon - 1].reshape(-1, *self.bounds.shape)
        return action, torch.cat([used + 1, history.flatten(1), plan.flatten(1)], 1)

    def initial_state(self) -> Tensor:
        return self.bounds.low.new_zeros(sum(self.state_sizes))

    def forward(self, obs: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step of one episode, which is what --export writes."""
        action, state = self.act([x[None] for x in self.prepare(obs)], state[None])
        return action[0], state[0]

    def facts(self) -> dict[str, Any]:
        """For policy.json. The state ends with the chunk, from the action that was just returned on."""
        args = self.args
        size = sum(self.state_sizes)
        chunk = [size - (args.horizon - args.obs_horizon + 1) * self.action_size, size]
        timing = {"action_horizon": args.action_horizon, "delay": args.delay}
        return {"state_size": size, "chunk": chunk, **timing, **self.bounds.facts}


# ---- One update, and the loop ----


def imitation_loss(policy: Policy, inputs: Inputs, actions: Tensor, mask: Tensor) -> Tensor:
    """The mean over the steps at which `mask` (B, H) is 1."""
    denoise, origin = policy.condition_on(policy.encode(inputs))
    loss = LOSSES[policy.args.method]
    errors = loss(denoise, policy.action_scaler(actions - origin)).mean(-1)
    return (mask * errors).sum() / mask.sum()


def learning_rate(step: int, args: Args) -> float:
    """A linear warm-up, and then half a cosine down to 0 at the end of the budget."""
    if step < args.warmup:
        return args.lr * (step + 1) / args.warmup
    return args.lr * (1 + math.cos(math.pi * (step - args.warmup) / (args.total_timesteps - args.warmup))) / 2


def average_decay(step: int) -> float:
    """min(0.9999, 1 - n^-0.75): the exponential moving average (EMA) lengthens its memory as training goes on."""
    return min(0.9999, 1 - max(step, 1) ** -0.75)


class DiffusionPolicy(nn.Module):
    """`policy` is trained. `average`, the EMA of its weights, is what acts."""

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.policy = Policy(observation_space, action_space, args).to(device)
        self.average = copy.deepcopy(self.policy).eval().requires_grad_(False)
        default_batch_size = 64 if self.policy.images else 256
        self.batch_size = args.batch_size or default_batch_size

        weights = self.policy.parameters()
        self.optimizer = torch.optim.AdamW(weights, args.lr, (0.95, 0.999), weight_decay=args.weight_decay, fused=True)
        self.precision = common.pick_precision(args.precision, device, self.policy, self.batch_size)
        self.imitation_loss = torch.compile(imitation_loss, disable=not args.compile)
        self.descend = common.cuda_graph(self.descend, args, device, [self.optimizer])  # type: ignore

    def fit_scalers(self, vectors: Tensor, actions: Tensor) -> None:
        """Before the first update, from windows of the data. (B, O, V), (B, H, A)"""
        self.policy.fit_scalers(vectors, actions)
        self.average.fit_scalers(vectors, actions)

    def update(self, inputs: Inputs, actions: Tensor, mask: Tensor, step: int) -> dict[str, Tensor]:
        self.optimizer.param_groups[0]["lr"] = learning_rate(step, self.args)
        loss = self.descend(inputs, actions, mask)
        for averaged, weight in zip(self.average.parameters(), self.policy.parameters(), strict=True):
            averaged.lerp_(weight.detach(), 1 - average_decay(step))
        return {"losses/imitation": loss}

    def descend(self, inputs: Inputs, actions: Tensor, mask: Tensor) -> Tensor:
        with self.precision.autocast():
            loss = self.imitation_loss(self.policy, inputs, actions, mask)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def learn(agent: DiffusionPolicy, data: Windows, run: common.Run, args: Args) -> None:
    while run.step < args.total_timesteps:
        inputs, actions, mask = data.sample(agent.batch_size)
        metrics = agent.update(inputs, actions, mask, run.step)
        run.step += 1

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics | {"charts/learning_rate": learning_rate(run.step - 1, args)})
        if run.evaluation_due() or (run.step == args.total_timesteps and not args.env):
            validate(agent, data, run, args)
        run.checkpoint()


# ---- Judging it: in the environment, and on episodes that it was not trained on ----


def validate(agent: DiffusionPolicy, data: Windows, run: common.Run, args: Args) -> None:
    """best.pt has the highest return, or with no environment the lowest error on the validation episodes."""
    windows = data.validation if len(data.validation) else data.held_out
    if len(windows):
        error = forecast(agent, data, windows).error()
        run.log({"eval/held_out_error": error})
        if len(data.validation):
            run.keep_if_best(-error)
    if args.env:
        run.log_evaluation(common.validate(make_player(agent), args, make=make_env))


def forecast(agent: DiffusionPolicy, data: Windows, windows: Tensor) -> common.Forecast:
    policy = agent.average
    windows = thinned(windows, 4096)
    chunks = []
    with common.own_random_state(0):
        for rows in windows.split(agent.batch_size):
            inputs, _, _ = data.batch(rows)
            chunks.append(policy.predict(policy.encode(inputs)).cpu())
    from_now = windows[:, agent.args.obs_horizon - 1 :]
    return common.Forecast(torch.cat(chunks), from_now, data.actions, agent.args.action_horizon)


def replay(agent: DiffusionPolicy, data: Windows, spans: list[Span]) -> common.Forecast:
    """The actions that it would send on being shown these episodes, as one long chunk for each."""
    policy = agent.average
    first, stop = torch.tensor(spans).T[..., None]
    steps = min(1000, int((stop - first).max()))
    rows = (first + torch.arange(steps)).minimum(stop - 1)
    state = policy.initial_state().expand(len(rows), -1)
    sent = []
    with common.own_random_state(0):
        for now in rows.T:
            action, state = policy.act([x[now] for x in data.inputs], state)
            sent.append(action.reshape(len(rows), -1).cpu())
    return common.Forecast(torch.stack(sent, 1), rows, data.actions, agent.args.action_horizon)


def judge(agent: DiffusionPolicy, data: Windows, run: common.Run) -> dict[str, float]:
    """The scores on the held-out episodes, and a picture of the first."""
    spans = data.split.held_out
    decisions = data.windows_of(spans[:1])[:: agent.args.action_horizon]
    common.draw_chunks(forecast(agent, data, decisions[:400]), run)
    errors = common.error_scores(forecast(agent, data, data.held_out), [first for first, _ in spans], run.recording)
    return errors | common.join_scores(replay(agent, data, spans[:32]), agent.args.delay)


def make_player(agent: DiffusionPolicy) -> common.Player:
    policy = agent.average

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.vmap(policy.prepare)(envs.obs("cpu"))
        return policy.act(inputs, state)

    return common.Player(act, policy.initial_state())


# ---- The data ----


def window_rows(first: int, stop: int, args: Args) -> Tensor:
    """An episode's windows, at least one, as rows of the data. Past either end, that row repeats. -> (windows, H)"""
    earliest = first - args.obs_horizon + 1
    overhang = args.horizon - args.obs_horizon if args.mask_padding else args.action_horizon - 1  # of the last window
    latest = stop - args.horizon + overhang
    starts = torch.arange(earliest, max(earliest, latest) + 1)
    return (starts[:, None] + torch.arange(args.horizon)).clamp(first, stop - 1)


def thinned(windows: Tensor, most: int) -> Tensor:
    """At most so many, evenly spaced."""
    return windows[:: 1 + len(windows) // most]


class Windows:
    """The demonstrations end to end, and the rows of each window. Whole episodes are held out."""

    def __init__(self, episodes: Episodes, policy: Policy, args: Args) -> None:
        self.files = episodes.files
        self.args = args
        self.device = policy.bounds.low.device
        obs, self.actions = episodes.tensors()
        if episodes.shrunk_from:
            self.inputs = torch.vmap(policy.split)(obs)  # the images are not copied
        else:
            self.inputs = torch.vmap(policy.prepare, chunk_size=256)(obs)

        self.split = split_episodes(episodes, args)
        self.training, self.validation, self.held_out = map(self.windows_of, self.split)
        if not args.evaluate:
            trained_on = f"{len(self.training):,} windows of {len(self.split.training):,} episodes"
            common.say(f"Data: {episodes.summary()}. Training on {trained_on}.")
            origins = episodes.origins()[self.training[:, 0].numpy()]
            self.training = self.training[weighted(origins, args.dataset_weights)]

    def windows_of(self, spans: list[Span]) -> Tensor:
        none = torch.zeros(0, self.args.horizon, dtype=torch.long)
        return torch.cat([none, *(window_rows(first, stop, self.args) for first, stop in spans)])

    def recorded(self, rows: Tensor) -> Tensor:
        """False past the episode's end, where a window's rows repeat. (B, H)"""
        advances = rows[:, self.args.obs_horizon - 1 :].diff() > 0
        return F.pad(advances, (self.args.obs_horizon, 0), value=True)

    def batch(self, rows: Tensor) -> tuple[Inputs, Tensor, Tensor]:
        """(B, H) -> each input (B, O, ...), the actions (B, H, A), and the loss's mask (B, H)"""
        observed = rows[:, : self.args.obs_horizon]
        inputs = [x[observed].to(self.device) for x in self.inputs]
        mask = self.recorded(rows).float() if self.args.mask_padding else torch.ones(rows.shape)
        return inputs, self.actions[rows].to(self.device), mask.to(self.device)

    def sample(self, batch_size: int) -> tuple[Inputs, Tensor, Tensor]:
        return self.batch(self.training[torch.randint(len(self.training), (batch_size,))])

    def vectors_and_actions(self) -> tuple[Tensor, Tensor]:
        """Of enough training windows for their statistics."""
        rows = thinned(self.training, 100_000)
        vectors = self.inputs[0][rows[:, : self.args.obs_horizon]]
        return vectors.to(self.device), self.actions[rows].to(self.device)


# ---- The command line ----


def check_settings(args: Args) -> None:
    least = args.obs_horizon - 1 + args.delay + args.action_horizon
    parts = "--obs-horizon - 1 + --delay + --action-horizon"
    require(args.horizon >= least, f"--horizon must be at least {least}: {parts}. Raise it, or lower those.")
    require(args.cnn_channels, "--cnn-channels needs at least one block.")
    require(args.crop > 0, "--crop must be above 0.")
    if args.method == "ddim":
        require(args.sampling_steps <= K, f"--sampling-steps is at most {K} for DDIM.")
    if args.network == "unet":
        multiple = 2 ** (args.layers - 1)
        require(args.units % 8 == 0, "A U-Net needs --units to be a multiple of 8.")
        require(args.horizon % multiple == 0, f"With these --layers, a U-Net needs a --horizon in {multiple:,}s.")

    learned_with = ("method", "scaling", "obs_differences", "relative_to", "relative_obs")
    common.require_as_trained(args, args.evaluate or args.init, *learned_with, ddim="ddpm")


def start(agent: DiffusionPolicy, data: Windows, env: common.Recorder, run: common.Run, args: Args) -> None:
    """The statistics are the data's, unless --init or the run's own checkpoint replaces them."""
    agent.fit_scalers(*data.vectors_and_actions())
    scalers = [module for module in agent.modules() if isinstance(module, Scaler)]
    ranges = [bound for scaler in scalers for bound in (scaler.low, scaler.high)]  # --init leaves this data's
    run.initialise(agent, args.init, keep=ranges)
    run.notices.append(str(agent.precision))
    run.start(env, agent, None, data.files, optimizer=agent.optimizer)
    if run.step == 0:  # under --init, training goes on from the weights that were scored
        agent.policy.load_state_dict(agent.average.state_dict())


def train(args: Args) -> dict[str, float]:
    args = choose_env(common.resolve(args, **PRESETS), default="folio_envs:TwoRoutes-v0")
    if not args.env:  # a recording declares no bounds, and an environment that scores it later must not add its own
        args = replace(args, scale_by_bounds=False)
    common.check_rendering(args, make_env)

    with common.Run(args, args.total_timesteps, files=[common.CHUNKS_PICTURE]) as run:
        env, episodes, run.recording = open_demonstrations(args, lambda space: Shrink(space, args))
        if episodes is not None and not args.evaluate:
            run.choose(task_defaults(episodes, args))
        check_settings(args)
        agent = run.build(DiffusionPolicy, env.observation_space, env.action_space, args)
        data = None if episodes is None else Windows(episodes, agent.policy, args)
        del episodes  # vectors would be held twice
        if args.evaluate:
            run.load(agent, args.evaluate)
        elif data is not None:
            start(agent, data, env, run, args)
            learn(agent, data, run, args)

        if not run.result or args.render:
            scores = common.evaluate(make_player(agent), args, make_env) if args.env else {}
            if data is not None and data.split.held_out:
                scores |= judge(agent, data, run)
            run.finish(scores)
        plot = "" if args.env else "losses/imitation"
        return common.conclude(run, env, make_player(agent), agent.average, agent.average.facts(), make_env, plot)


if __name__ == "__main__":
    train(common.parse_args(Args, None, **PRESETS))
