"""DreamerV3 as published in Nature. Its update equals that of the authors' code, number for number.

    python dreamer_v3_nature.py                    # Pendulum, on a laptop's CPU
    python dreamer_v3_nature.py --preset atari100k --env folio_envs:atari100k/Pong-v0 --size 12m

Paper: Hafner et al., Mastering diverse control tasks through world models, 2025, https://arxiv.org/abs/2301.04104.
tests/test_reference_dreamer_v3_nature.py compares it with github.com/danijar/dreamerv3 at e3f0224. Departures:
- The defaults are small and quick. `--preset` has the authors' settings.
- Without a preset, vectors are standardised and rewards scaled, and a vector's errors weigh more beside the KL.
- Without a preset, the learning rate is annealed to 0.
- Evaluation is greedy unless `--eval-sampled` is given, as it is in every preset.
- Without a preset, the agent acts at random and holds its actions while every reward is the same.
- A budget too short for the authors' wait of B T windows starts training sooner.
- Discrete observations arrive as one-hot vectors, and are reconstructed as any other vector is.

The file reads: layers, world model, behaviour, update, replay buffer, loop. `sg` is stop-gradient.
Shapes: T trained steps of a window, B windows, H horizon, N = T B rollouts, F state, E embedding, A action.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import common
from common import Count, Discount, Fraction, FromTask, NonNegative, Positive, Size, SizeOr0, Whole, require

Tensors = dict[str, Tensor]
FULL_RATE_UPDATES = 2000  # before annealing begins, since a short run needs all of its speed


@dataclass
class Args(common.RunArgs):
    """DreamerV3 as published in Nature. Rerun a command to resume its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 8000  # training budget, in environment steps
    preset: Literal["paper", "dmc_proprio", "dmc_vision", "atari100k", "crafter"] | None = None  # the authors' settings
    eval_every: FromTask[Whole] = 2000  # steps between evaluations during training, which choose best.pt; 0 is none
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit

    # Observations and actions
    action_repeat: FromTask[Count] = 1  # environment steps per decision
    action_low: tuple[float, ...] = ()  # narrower lower bounds, one per action dimension
    action_high: tuple[float, ...] = ()  # narrower upper bounds; equal bounds fix a dimension
    pixels: bool = False  # learn from rendered frames instead of the observation
    image_size: Size = 64  # longer image sides are shrunk to this; each is then rounded up to a multiple of 16
    scale_by_bounds: bool = True  # an image's scale is that of its declared bounds; without this, uint8's is 0 to 255
    normalize: bool = True  # standardise vectors, and images under 16 pixels as vectors; scale rewards to about 1

    # Replay buffer
    seek_signal: bool = True  # act at random with held actions until a reward varies or an episode terminates
    train_ratio: FromTask[Positive] = 64.0  # replay ratio: time steps trained on, per time step stored
    buffer_size: Count = 500_000  # capacity of the replay buffer, in time steps
    batch_size: Count = 16  # B, sequences (windows) per batch
    batch_length: Count = 8  # T, trained time steps per sequence
    start_windows: Count | None = None  # windows stored before training; None is B T, and a short budget takes fewer

    # Network sizes
    size: Literal["tiny", "1m", "12m", "25m", "50m", "100m", "200m", "400m"] = "tiny"  # all but tiny are the authors'
    deter_size: SizeOr0 = 0  # size of the deterministic state h; 0 takes it from --size
    hidden: SizeOr0 = 0  # width of the RSSM's layers; 0 takes it from --size
    units: SizeOr0 = 0  # width of every other hidden layer; 0 takes it from --size
    classes: FromTask[SizeOr0] = 0  # classes of each categorical variable in z; 0 takes it from --size
    cnn_depth: SizeOr0 = 0  # the convolutions have 2, 3, 4 and 4 times this many channels; 0 takes it from --size
    groups: Size = 16  # categorical variables in the stochastic state z
    blocks: Size = 4  # blocks of the GRU's block-diagonal weights
    bins: Size = 63  # two-hot bins of the reward head and the critic; an odd number

    # Losses
    prediction_scale: FromTask[NonNegative] = 1.0  # weight of the losses of vectors, reward and continue flag
    dynamics_scale: NonNegative = 1.0  # weight of the dynamics loss, the KL that trains the prior
    representation_scale: NonNegative = 0.1  # weight of the representation loss, the KL that trains the posterior
    replay_value_scale: NonNegative = 0.3  # weight of the critic's loss on replayed steps
    free_nats: NonNegative = 1.0  # free bits, in nats: a time step's KL is not penalised below this
    unimix: Fraction = 0.01  # the uniform share of each categorical variable in z
    horizon: Count = 10  # H, length of an imagined rollout
    gamma: FromTask[Discount] = 0.98  # γ, the discount factor per decision
    lam: Fraction = 0.95  # λ of the λ-return; 0 bootstraps from the critic after one step, 1 only at the horizon
    entropy_bonus: NonNegative = 3e-3  # η, weight of the entropy bonus beside the normalised advantage

    # Optimiser
    lr: Positive = 1e-3  # LaProp's learning rate, for all networks
    anneal_lr: bool = True  # after 2,000 updates, anneal it linearly to 0 at the end of the budget
    warmup: Whole = 100  # updates over which the learning rate rises from 0
    clip_ratio: Positive = 0.3  # adaptive gradient clipping: a tensor's largest gradient norm, over its own norm
    spread_rate: Fraction = 0.01  # rate of the moving averages of the return percentiles, which scale advantages
    tau: Fraction = 0.02  # rate of Polyak averaging for the slow critic
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(self.action_repeat, pixels=self.pixels)

    def fitted_defaults(self) -> dict[str, Any]:
        inherited = common.as_trained(self.init, "scale_by_bounds", "normalize", "classes", "action_repeat")
        defaults = common.protocol_defaults(self) | inherited

        longest_wait = self.total_timesteps * 3 // 5 // self.action_repeat  # in stored steps
        windows = windows_in(longest_wait, self)
        if windows < self.batch_size * self.batch_length:
            defaults["start_windows"] = max(1, windows)
        return defaults


# deter_size, then hidden and units, then classes and cnn_depth
SIZES = {
    "tiny": (64, 64, 4), "1m": (512, 64, 4), "12m": (2048, 256, 16), "25m": (3072, 384, 24), "50m": (4096, 512, 32),
    "100m": (6144, 768, 48), "200m": (8192, 1024, 64), "400m": (12288, 1536, 96),
}  # fmt: skip
PAPER: dict[str, Any] = {
    "size": "200m", "groups": 32, "blocks": 8, "bins": 255, "batch_size": 16, "batch_length": 64,
    "horizon": 15, "gamma": 1 - 1 / 333, "lr": 4e-5, "warmup": 1000, "entropy_bonus": 3e-4, "eval_sampled": True,
    "action_repeat": 1, "seek_signal": False, "normalize": False, "prediction_scale": 1.0, "train_ratio": 64.0,
    "anneal_lr": False,
}  # fmt: skip
LONG = PAPER | {"total_timesteps": 1_100_000, "buffer_size": 1_200_000, "eval_every": 100_000}
SHORT = PAPER | {"total_timesteps": 110_000, "buffer_size": 120_000, "eval_every": 20_000}
PRESETS = {
    "paper": PAPER,
    "dmc_proprio": LONG | {"env": "folio_envs:dmc/walker-walk-v0", "train_ratio": 1024.0, "num_envs": 16, "size": "1m"},
    "dmc_vision": LONG | {"env": "folio_envs:dmc-pixels/walker-walk-v0", "train_ratio": 256.0, "num_envs": 16},
    "atari100k": SHORT | {"env": "folio_envs:atari100k/Boxing-v0", "train_ratio": 256.0},
    "crafter": LONG | {"env": "folio_envs:crafter-v0", "train_ratio": 512.0},
}


def action_repeat_for(env: common.Recorder, args: Args) -> int:
    """Long control at a high rate gets about 25 decisions a second, or a short horizon would see nothing."""
    state = env.unwrapped.observation_space  # before any one-hot encoding
    has_real_state = len(state.shape or ()) == 1 and "float" in str(state.dtype)
    is_control = isinstance(env.action_space, gym.spaces.Box) or has_real_state  # a board game's move is never held
    is_long_control = is_control and (env.time_limit or 0) >= 1000
    if not (is_long_control and args.is_undecided("action_repeat")):
        return 1
    return min(max(round((env.metadata.get("render_fps") or 0) / 25), 1), 4)


def task_defaults(env: common.Recorder, args: Args) -> dict[str, Any]:
    """The budget grows with an episode's length and with the sizes of the spaces. So does the discount's horizon."""
    episode = env.time_limit or 1000  # decisions
    size = min(common.count_numbers(env.observation_space) + common.count_numbers(env.action_space), 20)
    repeat = action_repeat_for(env, args)
    budget = min(max(15 * episode * size // 2, 8000), 100_000) * repeat
    defaults: dict[str, Any] = {
        "total_timesteps": budget,
        "eval_every": max(2000, budget // 10),
        "action_repeat": repeat,
        "gamma": 0.98 if episode / repeat <= 250 else 0.99,
        "train_ratio": 64.0 if budget <= 10_000 else 32.0,
    }
    if not all(image_range(entry, args) for entry in common.by_name(env.observation_space).values()):
        defaults["prediction_scale"] = 50.0  # a vector's errors would be lost beside the KL, where an image's are not
    if args.size == "tiny":
        defaults["classes"] = 8
    return defaults


def with_sizes(args: Args) -> Args:
    """The sizes that were left at 0 are those of --size."""
    deter, width, depth = SIZES[args.size]
    sizes: dict[str, Any] = {"deter_size": deter, "hidden": width, "units": width, "classes": depth, "cnn_depth": depth}
    return replace(args, **{name: getattr(args, name) or size for name, size in sizes.items()})


# ---- Layers and distributions ----


def initialise(module: Any, fan_in: int, gain: float = 1.0) -> Any:
    """A normal distribution truncated at ±2, which the factor 1.1368 brings back to a variance of 1 / fan_in."""
    nn.init.trunc_normal_(module.weight)
    module.weight.data.mul_(gain * 1.1368 / math.sqrt(fan_in))
    nn.init.zeros_(module.bias)
    return module


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    return initialise(nn.Linear(inputs, outputs), inputs, gain)


class BlockLinear(nn.Module):
    """A block-diagonal linear layer. A block sees its piece of x (N, ...), and all of `shared`."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs // blocks, outputs // blocks))
        self.bias = nn.Parameter(torch.empty(outputs))
        initialise(self, inputs)

    def forward(self, x: Tensor, shared: Tensor | None = None) -> Tensor:
        blocks = len(self.weight)
        x = x.unflatten(-1, (blocks, -1)).transpose(0, 1)
        if shared is not None:
            x = torch.cat([x, shared.expand(blocks, -1, -1)], -1)
        return torch.baddbmm(self.bias.view(blocks, 1, -1), x, self.weight).transpose(0, 1)  # (N, blocks, ...)


class NormAct(nn.Module):
    """RMS norm over the last axis, then SiLU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.rms_norm(x.float(), self.scale.shape, self.scale, eps=1e-4))


class Conv(nn.Conv2d):
    """5 x 5, on (N, row, column, channel). It halves the sides after it by max-pooling, or doubles them before."""

    def __init__(self, inputs: int, outputs: int, direction: Literal["down", "up"]) -> None:
        super().__init__(inputs, outputs, 5, padding=2)
        self.up = direction == "up"
        initialise(self, 25 * inputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, 1)
        if self.up:
            x = F.interpolate(x, scale_factor=2)
        x = super().forward(x)
        if not self.up:
            x = F.max_pool2d(x, 2)
        return x.movedim(1, -1)


def hidden_layers(inputs: int, units: int, layers: int) -> nn.Sequential:
    net = nn.Sequential(linear(inputs, units), NormAct(units))
    for _ in range(layers - 1):
        net.extend([linear(units, units), NormAct(units)])
    return net


def mlp(inputs: int, units: int, layers: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    """`gain` scales the output layer's initial weights."""
    return nn.Sequential(*hidden_layers(inputs, units, layers), linear(units, outputs, gain))


def symlog(x: Tensor) -> Tensor:
    """Near x for small x, and logarithmic beyond."""
    return x.sign() * x.abs().log1p()


def noise(kind: Literal["normal", "exponential"], like: Tensor) -> Tensor:
    """Every sample of a latent or an action draws through this."""
    if kind == "normal":
        return common.noise(torch.randn, like)
    return -common.noise(torch.rand, like).log()


def sample_one_hot(probs: Tensor) -> Tensor:
    """A categorical sample by the Gumbel-max trick, in its form with exponential noise."""
    winner = (probs.detach() / noise("exponential", probs)).max(-1, keepdim=True).indices  # argmax is slower
    return torch.zeros_like(probs).scatter(-1, winner, 1.0)


def kl_divergence(q: Tensor, p: Tensor) -> Tensor:
    """KL(q ‖ p) = Σ q log(q / p), over groups and classes."""
    return (q * (q / p).log()).sum((-2, -1))


class TwoHotHead(nn.Module):
    """Regression as classification over bins, so that the gradient's size does not depend on the target's."""

    def __init__(self, state_size: int, layers: int, args: Args) -> None:
        super().__init__()
        require(args.bins >= 3 and args.bins % 2 == 1, "--bins must be odd and at least 3, so that one lies at 0.")
        self.net = mlp(state_size, args.units, layers, args.bins, gain=0)
        positive = torch.linspace(0, 20, args.bins // 2 + 1)[1:].expm1()
        self.bins = nn.Buffer(torch.cat([-positive.flip(0), torch.zeros(1), positive]), persistent=False)

    def forward(self, state: Tensor) -> Tensor:
        """Logits over the bins. (..., F) -> (..., bins)"""
        return self.net(state).float()

    def mean(self, logits: Tensor) -> Tensor:
        """sg Σ p_i b_i. Mirrored bins cancel first, or the rounding of the huge outer terms would swamp the rest."""
        probs = logits.detach().softmax(-1)
        half = len(self.bins) // 2
        return ((probs[..., -half:] - probs[..., :half].flip(-1)) * self.bins[-half:]).sum(-1)

    def predict(self, state: Tensor) -> Tensor:
        return self.mean(self(state))

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """Summed over targets: the cross-entropy from the distribution on two neighbouring bins with that mean."""
        target = torch.stack(targets, -1).detach()
        above = torch.bucketize(target, self.bins).clamp(1, len(self.bins) - 1)
        below = above - 1
        share = ((target - self.bins[below]) / (self.bins[above] - self.bins[below])).clamp(0, 1)
        at_below, at_above = logits.log_softmax(-1).gather(-1, torch.cat([below, above], -1)).chunk(2, -1)
        return -torch.lerp(at_below, at_above, share).sum(-1)


# ---- The world model ----


class RSSM(nn.Module):
    """The recurrent state-space model. A state s = [h, z] has a deterministic and a stochastic part."""

    def __init__(self, embed_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        require(args.deter_size % args.blocks == 0, "--deter-size must be a multiple of --blocks.")
        h_size = args.deter_size
        z_size = args.groups * args.classes
        self.sizes = [h_size, z_size]
        self.classes = args.classes
        self.unimix = args.unimix

        self.inputs = nn.ModuleList(hidden_layers(size, args.hidden, 1) for size in (h_size, z_size, action_size))
        self.mix = BlockLinear(h_size + args.blocks * 3 * args.hidden, h_size, args.blocks)
        self.mix_norm = NormAct(h_size)
        self.gates = BlockLinear(h_size, 3 * h_size, args.blocks)
        self.prior_net = mlp(h_size, args.hidden, 2, z_size)
        self.posterior_net = mlp(h_size + embed_size, args.hidden, 1, z_size)

    def advance(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        """h_t, by a block GRU. A block sees its own part of h_{t-1}, and an embedding of all of h, z and a."""
        embedded = [layer(x) for layer, x in zip(self.inputs, (h, z, action.clamp(-1, 1)), strict=True)]
        x = self.mix_norm(self.mix(h, torch.cat(embedded, -1)).flatten(1))
        reset, candidate, update = self.gates(x).float().chunk(3, -1)
        candidate = (reset.sigmoid() * candidate).tanh()
        return torch.lerp(h.view_as(update), candidate, (update - 1).sigmoid()).flatten(1)

    def probs(self, logits: Tensor) -> Tensor:
        """p = 0.99 softmax + 0.01 / classes. No class is ever ruled out, which bounds the KL."""
        logits = logits.float().unflatten(-1, (-1, self.classes))
        probs = logits.softmax(-1) if self.classes >= 16 else logits.mT.softmax(-2).mT  # a short last axis is slow
        return (1 - self.unimix) * probs + self.unimix / self.classes

    def prior(self, h: Tensor) -> Tensor:
        """p(z_t | h_t): the transition model's prediction, before o_t is seen."""
        return self.probs(self.prior_net(h))

    def observe_step(self, state: Tensor, action: Tensor, embed: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """h_t, and the posterior q(z_t | h_t, o_t)."""
        carry = ~first[:, None]  # h, z and the action are all zeroed at an episode's start
        h, z = (state * carry).split(self.sizes, -1)
        h = self.advance(h, z, action * carry)
        return h, self.probs(self.posterior_net(torch.cat([h, embed], -1)))

    def observe(self, state: Tensor, actions: Tensor, embeds: Tensor, firsts: Tensor) -> tuple[Tensor, Tensor]:
        """Filter windows from `state` (B, F) on. Returns the states (T, B, F) and their posteriors."""
        states = []
        posteriors = []
        for action, embed, first in zip(actions, embeds, firsts, strict=True):
            h, posterior = self.observe_step(state, action, embed, first)
            z = sample_one_hot(posterior) + (posterior - posterior.detach())  # straight-through gradients
            state = torch.cat([h, z.flatten(1)], -1)
            states.append(state)
            posteriors.append(posterior)
        return torch.stack(states), torch.stack(posteriors)


def image_range(entry: gym.Space, args: Args) -> tuple[float, float] | None:
    """The values that are stored as 0 and as 255, or None for an entry that is taken as a vector."""
    if not (isinstance(entry, Box) and common.is_image(entry) and entry.is_bounded()):
        return None
    if args.normalize and max(common.as_frames(torch.empty(entry.shape)).shape[-2:]) < 16:
        return None  # smaller than the CNN takes, and often a grid of symbols
    if entry.dtype == "uint8" and not args.scale_by_bounds:
        return 0, 255
    low, high = float(entry.low.min()), float(entry.high.max())
    return (low, high) if low < high else (0, 255)


class Moments(nn.Module):
    """A running mean and variance, a batch at a time (Chan's method)."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.var.sqrt() <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = bool(self.count) and not constant.all()
        if self.inherited:
            own_size = self.mean.abs() + (self.mean == 0)
            self.var.copy_(torch.where(constant, own_size.square(), self.var))

    def track(self, rows: Tensor) -> None:
        if self.inherited or not rows.numel():
            return
        var, mean = torch.var_mean(rows.to(self.mean), 0, correction=0)
        share = len(rows) / self.count.add_(len(rows))
        deviation = mean - self.mean
        self.mean.add_(share * deviation)
        self.var.lerp_(var + (1 - share) * deviation.square(), share)

    def std(self) -> Tensor:
        return self.var.sqrt().maximum(1e-6 * self.mean.abs()).clamp(min=1e-12)  # never magnify rounding errors

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std()


class Encoder(nn.Module):
    """All vectors pass through symlog and one MLP. All images, as bytes of one size, pass through one CNN."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        super().__init__()
        self.vectors: dict[str, int] = {}  # each one's size
        self.images: dict[str, int] = {}  # each one's channels
        self.bounds: dict[str, tuple[float, float]] = {}
        sides = []
        for name, entry in sorted(common.by_name(space).items()):
            require(isinstance(entry, Box), f"Unsupported observations: a {type(entry).__name__}. Use dagger.py.")
            if bounds := image_range(entry, args):
                frames, channels, height, width = common.as_frames(torch.empty(entry.shape)).shape
                self.images[name] = frames * channels
                self.bounds[name] = bounds
                sides.append((height, width))
            else:
                self.vectors[name] = math.prod(entry.shape)

        # The rows and columns that are left after the CNN has halved an image four times.
        self.grid = [math.ceil(min(max(side), args.image_size) / 16) for side in zip(*sides, strict=True)]
        self.depths = [sum(self.images.values())] + [factor * args.cnn_depth for factor in (2, 3, 4, 4)]
        self.moments = Moments((sum(self.vectors.values()),)) if args.normalize else None
        self.size = 0  # E
        if self.vectors:
            self.mlp = hidden_layers(sum(self.vectors.values()), args.units, 3)
            self.size += args.units
        if self.images:
            self.cnn = nn.Sequential()
            for inputs, outputs in pairwise(self.depths):
                self.cnn.extend([Conv(inputs, outputs, "down"), NormAct(outputs)])
            self.size += math.prod(self.grid) * self.depths[-1]

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """One raw observation, as the replay buffer stores it. Stacked frames become channels."""
        entries = common.by_name(obs)
        row = {name: entries[name].flatten() for name in self.vectors}
        for name, (low, high) in self.bounds.items():
            image = common.as_frames(entries[name]).flatten(0, 1)
            scaled = (image.float() - low) * (255 / (high - low))
            resized = F.adaptive_avg_pool2d(scaled[None], (16 * self.grid[0], 16 * self.grid[1]))[0]
            row[name] = resized.movedim(0, -1).round().clamp(0, 255).to(torch.uint8)
        return row

    def prepare_batch(self, obs: Tensor | Tensors, device: torch.device | str = "cpu") -> Tensors:
        """`obs` is on the CPU and moves afterwards, because MPS resizes only by whole factors."""
        return {name: x.to(device) for name, x in torch.vmap(self.prepare)(obs).items()}

    def joined(self, rows: Tensors) -> Tensor:
        return torch.cat([rows[name] for name in self.vectors], -1).float()

    def squashed(self, rows: Tensors) -> Tensor:
        """The vectors as the MLP reads them, and as the decoder predicts them."""
        vectors = self.joined(rows)
        return symlog(self.moments.standardise(vectors) if self.moments else vectors)

    def forward(self, rows: Tensors) -> Tensor:
        embeds = []
        if self.vectors:
            embeds.append(self.mlp(self.squashed(rows)))
        if self.images:
            images = torch.cat([rows[name] for name in self.images], -1) / 255 - 0.5
            embeds.append(self.cnn(images.flatten(0, -4)).reshape(*images.shape[:-3], -1))
        return torch.cat(embeds, -1)


class Decoder(nn.Module):
    """The encoder's mirror. It gives each entry's squared error: of symlog x for a vector, of x / 255 for an image."""

    def __init__(self, encoder: Encoder, args: Args) -> None:
        super().__init__()
        self.vectors = encoder.vectors
        self.images = encoder.images
        self.grid = encoder.grid
        z_size = args.groups * args.classes
        if self.vectors:
            self.mlp = hidden_layers(args.deter_size + z_size, args.units, 3)
            self.outputs = nn.ModuleList(linear(args.units, size) for size in self.vectors.values())
        if self.images:
            depths = encoder.depths[::-1]
            require(depths[0] % args.blocks == 0, "Four times --cnn-depth must be a multiple of --blocks.")
            grid_size = math.prod(self.grid) * depths[0]
            self.from_h = BlockLinear(args.deter_size, grid_size, args.blocks)
            self.from_z = mlp(z_size, 2 * args.units, 1, grid_size)
            self.cnn = nn.Sequential()
            for inputs, outputs in pairwise(depths):
                self.cnn.extend([NormAct(inputs), Conv(inputs, outputs, "up")])

    def forward(self, h: Tensor, z: Tensor, rows: Tensors, encoder: Encoder) -> Tensors:
        losses = {}
        if self.vectors:
            x = self.mlp(torch.cat([z, h], -1))
            targets = encoder.squashed(rows).split(list(self.vectors.values()), -1)
            for name, output, target in zip(self.vectors, self.outputs, targets, strict=True):
                losses[name] = (output(x) - target).square().sum(-1)
        if self.images:
            by_block = self.from_h(h.flatten(0, 1)).unflatten(-1, (*self.grid, -1))
            grid = by_block.movedim(1, -2).flatten(-2)  # each block fills its own channels: (N, row, column, channel)
            images = self.cnn(grid + self.from_z(z).view_as(grid)).float().sigmoid().unflatten(0, h.shape[:2])
            for name, image in zip(self.images, images.split(list(self.images.values()), -1), strict=True):
                losses[name] = (image - rows[name] / 255).square().sum((-3, -2, -1))
        return losses


def model_losses(agent: Dreamer, context: Tensor, batch: Tensors, args: Args) -> tuple[Tensor, Tensors]:
    """The posterior states (T, B, F) that follow `context` (B, F), and the terms of the negative ELBO, each (T, B)."""
    states, posterior = agent.rssm.observe(context, batch["action"], agent.encoder(batch), batch["first"])
    h, z = states.split(agent.rssm.sizes, -1)
    prior = agent.rssm.prior(h)

    continue_logits = agent.continue_head(states)[..., 0]
    continues = args.gamma * ~batch["terminal"]  # the head learns γ too
    return states, agent.decoder(h, z, batch, agent.encoder) | {
        "reward": agent.reward_head.loss(agent.reward_head(states), batch["reward"]),
        "continue": F.binary_cross_entropy_with_logits(continue_logits.float(), continues, reduction="none"),
        "dynamics": kl_divergence(posterior.detach(), prior).clamp(min=args.free_nats),
        "representation": kl_divergence(posterior, prior.detach()).clamp(min=args.free_nats),
    }


# ---- Behaviour, learned in imagination ----


class BoxActor(nn.Module):
    """a ~ N(tanh m, σ²), with σ between 0.1 and 1. Clipped to [-1, 1], it spans the bounds of each free dimension."""

    def __init__(self, actions: common.BoxActions, state_size: int, args: Args) -> None:
        super().__init__()
        self.actions = actions
        self.trunk = hidden_layers(state_size, args.units, 3)
        self.mean = linear(args.units, actions.size, gain=0.01)
        self.std = linear(args.units, actions.size, gain=0.01)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        x = self.trunk(state)
        mean = self.mean(x).float().tanh()
        std = 0.1 + 0.9 * (self.std(x).float() + 2).sigmoid()
        return mean, std

    def distribution(self, state: Tensor) -> Distribution:
        mean, std = self(state)
        return Independent(Normal(mean, std, validate_args=False), 1, validate_args=False)

    def act(self, state: Tensor, sample: bool = True) -> Tensor:
        mean, std = self(state)
        return mean + std * noise("normal", mean) if sample else mean


class OneHot(Categorical):
    """torch's OneHotCategorical checks its arguments whatever it is told, which makes the host wait for a GPU."""

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits).sum(-1)


class DiscreteActor(nn.Module):
    """a ~ softmax, as a one-hot vector"""

    def __init__(self, actions: common.DiscreteActions, state_size: int, args: Args) -> None:
        super().__init__()
        self.actions = actions
        self.net = mlp(state_size, args.units, 3, actions.size, gain=0.01)

    def distribution(self, state: Tensor) -> Distribution:
        return OneHot(logits=self.net(state).float(), validate_args=False)

    def act(self, state: Tensor, sample: bool = True) -> Tensor:
        probs = self.net(state).float().softmax(-1)
        return sample_one_hot(probs) if sample else probs  # `to_env` takes the likeliest


def make_actor(space: gym.Space, state_size: int, args: Args) -> BoxActor | DiscreteActor:
    actions = common.make_actions(space, args.action_low, args.action_high, skip_fixed=True)
    if isinstance(actions, common.DiscreteActions):
        return DiscreteActor(actions, state_size, args)
    return BoxActor(actions, state_size, args)


@torch.no_grad()
def imagine(agent: Dreamer, start: Tensor, horizon: int) -> tuple[Tensor, ...]:
    """Roll the prior forward from `start` (N, F). Returns s_0 .. s_H, a_0 .. a_{H-1}, r_1 .. r_H and c_0 .. c_H."""
    h, z = start.split(agent.rssm.sizes, -1)
    states = [start]
    actions = []
    for _ in range(horizon):
        actions.append(agent.actor.act(states[-1]))
        h = agent.rssm.advance(h, z, actions[-1])
        z = sample_one_hot(agent.rssm.prior(h)).flatten(1)
        states.append(torch.cat([h, z], -1))

    path = torch.stack(states)
    continues = agent.continue_head(path)[..., 0].float().sigmoid()
    return path, torch.stack(actions), agent.reward_head.predict(path[1:]), continues


def lambda_return(rewards: Tensor, discounts: Tensor, values: Tensor, lams: Tensor) -> Tensor:
    """R_k = r + c ((1 - λ) v + λ R_{k+1}), ending in the last v. Entry k of each input belongs to step k + 1."""
    returns = []
    later = values[-1]
    for k in reversed(range(len(rewards))):
        later = rewards[k] + discounts[k] * torch.lerp(values[k], later, lams[k])
        returns.append(later)
    return torch.stack(returns[::-1])


def percentiles(values: Tensor) -> tuple[Tensor, Tensor]:
    """The 5th and the 95th, as Tensor.quantile gives them. That would make the host wait for a GPU."""
    ordered = values.flatten().sort().values
    tail, share = divmod(0.05 * (len(ordered) - 1), 1)
    outer = int(tail)
    inner = min(outer + 1, len(ordered) - 1)
    return ordered[outer].lerp(ordered[inner], share), ordered[-1 - outer].lerp(ordered[-1 - inner], share)


def return_spread(averages: Tensor, returns: Tensor, rate: float) -> Tensor:
    """max(1, 95th - 5th percentile of R), after moving their running averages. It magnifies no small return."""
    averages.lerp_(torch.stack(percentiles(returns)), rate)
    return (averages[1] - averages[0]).clamp(min=1)


def imagination_losses(agent: Dreamer, start: Tensor, args: Args) -> tuple[Tensor, Tensors, Tensors]:
    """On one rollout from each state (N, F): the λ-returns, the losses of actor and critic, all (H, N), and metrics."""
    states, actions, rewards, continues = imagine(agent, start, args.horizon)
    weights = continues[:-1].cumprod(0)  # the discounted chance of reaching each step

    logits = agent.critic(states[:-1])  # v_H has no target, so it stays out of the backward pass
    values = torch.cat([agent.critic.mean(logits), agent.critic.predict(states[-1:])])
    returns = lambda_return(rewards, continues[1:], values[1:], torch.full_like(rewards, args.lam))
    spread = return_spread(agent.actor.get_buffer("percentiles"), returns, args.spread_rate)
    advantages = (returns - values[:-1]) / spread

    policy = agent.actor.distribution(states[:-1])
    entropies = policy.entropy()
    losses = {
        "actor": -weights * (advantages * policy.log_prob(actions) + args.entropy_bonus * entropies),  # REINFORCE
        "critic": weights * agent.critic.loss(logits, returns, agent.slow_critic.predict(states[:-1])),
    }
    metrics = {"charts/entropy": entropies.mean(), "charts/value": values.mean(), "charts/spread": spread}
    return returns, losses, metrics


def replay_value_loss(agent: Dreamer, states: Tensor, imagined: Tensor, batch: Tensors, args: Args) -> Tensor:
    """The critic's loss (T - 1, B) on λ-returns of the real rewards, which bootstrap from the `imagined` returns."""
    discounts = args.gamma * ~batch["terminal"]
    goes_on = ~batch["last"]
    returns = lambda_return(batch["reward"][1:], discounts[1:], imagined[1:], args.lam * goes_on[1:])
    logits = agent.critic(states[:-1])  # the states are not detached, so this loss shapes the world model too
    return goes_on[:-1] * agent.critic.loss(logits, returns, agent.slow_critic.predict(states[:-1]))


# ---- One update ----


class LaProp(torch.optim.Optimizer):
    """Adaptive gradient clipping, then RMSProp, then momentum. Adam has the last two the other way round."""

    def __init__(self, parameters: Iterable[Tensor], args: Args) -> None:
        super().__init__(parameters, {"lr": args.lr, "warmup": args.warmup, "clip_ratio": args.clip_ratio, "step": 0})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {"square": torch.zeros_like(weight), "momentum": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self) -> Tensor:  # type: ignore[override]
        """Returns the norm of the whole gradient before clipping. Each `_foreach` call acts on a list of tensors."""
        group = self.param_groups[0]
        weights = group["params"]
        grads = [weight.grad for weight in weights]
        squares = [self.state[weight]["square"] for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]

        lr = group["lr"]
        if group["step"] < group["warmup"]:
            lr *= group["step"] / group["warmup"]
        group["step"] += 1
        n = group["step"]

        # Clip each tensor's gradient to a share of that tensor's own norm.
        weight_norms = torch.stack(torch._foreach_norm(weights))
        grad_norms = torch.stack(torch._foreach_norm(grads))
        limits = group["clip_ratio"] * weight_norms.clamp(min=1e-3)
        torch._foreach_mul_(grads, (limits / grad_norms).clamp(max=1).unbind())

        # v = 0.999 v + 0.001 g², and its root, corrected for starting at 0.
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, grads, grads, 0.001)
        rms = torch._foreach_div(squares, 1 - 0.999**n)
        torch._foreach_sqrt_(rms)
        torch._foreach_add_(rms, 1e-20)

        # m = 0.9 m + 0.1 g / √v, and a step along it, corrected likewise.
        torch._foreach_mul_(momenta, 0.9)
        torch._foreach_addcdiv_(momenta, grads, rms, 0.1)
        torch._foreach_add_(weights, momenta, alpha=-lr / (1 - 0.9**n))
        return grad_norms.norm()


class Dreamer(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        args = with_sizes(args)
        self.args = args
        self.device = torch.device(device)
        state_size = args.deter_size + args.groups * args.classes

        self.actor = make_actor(action_space, state_size, args)
        self.actor.register_buffer("percentiles", torch.zeros(2))  # of the returns, which scale its advantages
        self.critic = TwoHotHead(state_size, 3, args)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)  # a Polyak average, as a regulariser

        self.encoder = Encoder(observation_space, args)
        self.rssm = RSSM(self.encoder.size, self.actor.actions.size, args)
        self.decoder = Decoder(self.encoder, args)
        self.reward_head = TwoHotHead(state_size, 1, args)
        self.continue_head = mlp(state_size, args.units, 1, 1)
        self.reward_moments = Moments(()) if args.normalize else None  # of the rewards that are not 0
        self.to(device)

        self.optimizer = LaProp((weight for weight in self.parameters() if weight.requires_grad), args)
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size * args.batch_length)
        self.compiled_losses = common.compile_unrolled(self.losses, args.compile, self.device)
        self.backward = common.cuda_graph(self.backward, args, device)  # type: ignore

    def track(self, rows: Tensors) -> None:
        """Add a row of each environment to the statistics of --normalize."""
        if self.encoder.moments and self.encoder.vectors:
            self.encoder.moments.track(self.encoder.joined(rows))
        if self.reward_moments:
            self.reward_moments.track(rows["reward"][rows["reward"] != 0])

    def scaled(self, reward: Tensor) -> Tensor:
        """To a root mean square of 1. A shift would change which endings are worth reaching."""
        if not self.reward_moments:
            return reward
        return reward / torch.hypot(self.reward_moments.mean, self.reward_moments.std())

    def losses(self, context: Tensor, batch: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        """The total loss, the posterior states (T, B, F) and metrics."""
        args = self.args
        batch = batch | {"reward": self.scaled(batch["reward"])}
        states, terms = model_losses(self, context, batch, args)
        returns, behaviour, metrics = imagination_losses(self, states.detach().flatten(0, 1), args)
        imagined = returns[0].view_as(batch["reward"])
        terms = terms | behaviour | {"replay_value": replay_value_loss(self, states, imagined, batch, args)}

        scales = {
            **dict.fromkeys([*self.encoder.vectors, "reward", "continue"], args.prediction_scale),
            "dynamics": args.dynamics_scale,
            "representation": args.representation_scale,
            "replay_value": args.replay_value_scale,
        }
        total = torch.stack([scales.get(name, 1) * term.mean() for name, term in terms.items()]).sum()
        metrics |= {f"losses/{name}": term.mean() for name, term in terms.items()} | {"losses/total": total}
        return total, states.detach(), {tag: value.detach() for tag, value in metrics.items()}

    def backward(self, context: Tensor, batch: Tensors) -> tuple[Tensor, Tensors]:
        self.optimizer.zero_grad()
        with self.precision.autocast():
            loss, states, metrics = self.compiled_losses(context, batch)
        loss.backward()
        return states, metrics

    def update(self, context: Tensor, batch: Tensors) -> tuple[Tensor, Tensors]:
        """One backward pass and one optimiser serve all networks. Returns the posterior states and metrics."""
        states, metrics = self.backward(context, batch)
        metrics["losses/grad_norm"] = self.optimizer.step()
        for slow, live in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(live.detach(), self.args.tau)
        return states, metrics


# ---- The replay buffer ----


class Replay:
    """A circular replay buffer. Row t holds o_t, a_{t-1}, r_t, three flags, and the latest h_t and z_t computed there.

    The environments add a row each in turn, so the rows of one lie `streams` apart. A window is a row of context,
    whose stored state starts the RSSM, and the T rows after it.
    """

    def __init__(self, agent: Dreamer, space: gym.Space) -> None:
        args = agent.args
        self.args = args
        self.capacity = args.buffer_size
        self.streams = args.num_envs
        self.count = 0
        self.queue = common.Memory(head=torch.tensor(0))  # how many windows have left the online queue
        require(args.batch_length >= 2, "--batch-length must be at least 2.")
        rows_each = self.capacity // self.streams
        require(args.batch_length < rows_each, "--batch-length must be less than --buffer-size over --num-envs.")

        row = agent.encoder.prepare(common.as_tensors(common.blank_obs(space), space)) | {
            "first": torch.tensor(False),
            "last": torch.tensor(False),
            "terminal": torch.tensor(False),
            "reward": torch.tensor(0.0),
            "action": torch.zeros(agent.actor.actions.size),
            **self.packed(torch.zeros(sum(agent.rssm.sizes))),
        }
        size = self.capacity * sum(value.nbytes for value in row.values())
        common.require_memory(size, f"A replay buffer of {self.capacity:,} steps", "Lower --buffer-size or --size.")
        self.columns = {name: torch.empty(self.capacity, *x.shape, dtype=x.dtype) for name, x in row.items()}

        # Of older rows, a checkpoint writes these columns where they are marked, and clears the marks.
        self.revisable = ("h", "z")
        self.revised = torch.zeros(self.capacity, dtype=torch.bool)

    def has_signal(self) -> bool:
        """Until a reward has varied or an episode has terminated, every policy has the same value."""
        first, terminal, reward = (self.columns[name][: self.count] for name in ("first", "terminal", "reward"))
        reward = reward[~first]
        return bool(terminal.any() or (reward != reward[:1]).any())

    def packed(self, states: Tensor) -> Tensors:
        h = states[..., : self.args.deter_size]
        z = states[..., self.args.deter_size :].unflatten(-1, (self.args.groups, -1))
        return {"h": h, "z": z.argmax(-1).int()}  # the classes of a one-hot z

    def add(self, rows: Tensors, states: Tensor) -> None:
        """A row for each environment."""
        index = torch.arange(self.count, self.count + self.streams) % self.capacity
        for name, values in (rows | self.packed(states)).items():
            self.columns[name][index] = values.cpu()
        self.count += self.streams

    def next_start(self) -> int:
        """The number of a window's first row: that of the oldest in the online queue, or else a uniform one."""
        length = self.args.batch_length + 1
        oldest = max(0, self.count - self.capacity)
        stop = self.count - (length - 1) * self.streams  # a window that starts here is not yet whole
        while True:
            turn, stream = divmod(int(self.queue["head"]), self.streams)
            queued = (1 + turn * length) * self.streams + stream  # each stream's windows queue up back to back
            if queued >= stop:  # the queue is empty
                return int(torch.randint(oldest, stop, ()))
            self.queue["head"] += 1
            if queued >= oldest:  # it has not been overwritten
                return queued

    def sample(self, device: torch.device | str = "cpu") -> tuple[Tensor, Tensors, Tensor]:
        """The context (B, F), the rows (T, B, ...) and their index."""
        starts = torch.tensor([self.next_start() for _ in range(self.args.batch_size)])
        offsets = self.streams * torch.arange(self.args.batch_length + 1)
        index = (starts + offsets[:, None]) % self.capacity

        h = self.columns["h"][index[0]]
        z = F.one_hot(self.columns["z"][index[0]].long(), self.args.classes).flatten(1)
        context = torch.cat([h, z], -1).to(device)
        batch = {name: rows[index[1:]].to(device) for name, rows in self.columns.items() if name not in self.revisable}
        batch["last"][:-1] |= batch["first"][1:]  # an episode that a resume cut short is known by the reset after it
        return context, batch, index[1:]

    def refresh(self, index: Tensor, states: Tensor) -> None:
        """Store an update's states. Windows may overlap, so they are written in turn, and the later one wins."""
        for name, values in self.packed(states).items():
            for rows, window in zip(index.T, values.cpu().unbind(1), strict=True):
                self.columns[name][rows] = window
        self.revised[index] = True


def windows_in(stored: int, args: Args) -> int:
    """Every stored step starts a window, but for each environment's last T."""
    return stored - args.batch_length * args.num_envs


def updates_earned(stored: int, args: Args) -> int:
    """One update once the replay buffer holds B T windows, and then train_ratio / (B T) for each stored step."""
    batch_steps = args.batch_size * args.batch_length
    since_start = windows_in(stored, args) - (args.start_windows or batch_steps)
    if since_start < 0:
        return 0
    return 1 + int(since_start * args.train_ratio / batch_steps)


# ---- Acting, and the loop ----


class Policy(nn.Module):
    """`action, state = policy(obs, state)` in the environment's units. This is what --export writes.

    The state is [s, last action, 1], and zeros after a reset.
    """

    def __init__(self, agent: Dreamer) -> None:
        super().__init__()
        self.encoder = agent.encoder
        self.rssm = agent.rssm
        self.actor = agent.actor
        self.sampled = agent.args.eval_sampled
        self.sizes = [sum(agent.rssm.sizes), agent.actor.actions.env_size, 1]

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = {name: x[None] for name, x in self.encoder.prepare(obs).items()}
        action, state = self.act(rows, state[None], self.sampled)
        return action[0], state[0]

    @torch.no_grad()
    def act(self, rows: Tensors, state: Tensor, sample: bool) -> tuple[Tensor, Tensor]:
        """Filter a batch of observations, then act. Without `sample`, z is its mean and the action the likeliest."""
        latent, last_action, started = state.split(self.sizes, -1)
        last_action = self.actor.actions.from_flat(last_action)
        h, posterior = self.rssm.observe_step(latent, last_action, self.encoder(rows), first=started[:, 0] == 0)
        z = sample_one_hot(posterior) if sample else posterior
        latent = torch.cat([h, z.flatten(1)], -1)

        action = self.actor.actions.to_env(self.actor.act(latent, sample))
        flat_action = action.reshape(len(state), -1).float()
        return action, torch.cat([latent, flat_action, torch.ones_like(started)], -1)


def make_player(agent: Dreamer) -> common.Player:
    policy = Policy(agent)

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = agent.encoder.prepare_batch(envs.obs(), agent.device)
        return policy.act(rows, state, policy.sampled)

    return common.Player(act, torch.zeros(sum(policy.sizes), device=agent.device))


def learn(agent: Dreamer, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    replay = Replay(agent, env.observation_space)
    policy = Policy(agent)
    actions = agent.actor.actions
    memory = common.Memory(
        state=torch.zeros(len(envs), sum(policy.sizes), device=agent.device),
        action=actions.to_env(torch.zeros(len(envs), actions.size, device=agent.device)),
    )
    run.initialise(agent, args.init, statistics=Moments)
    run.notices.append(str(agent.precision))
    run.start(envs, agent, replay, player=memory, optimizer=agent.optimizer, queue=replay.queue)

    seeking = args.seek_signal and not args.init
    while run.step < args.total_timesteps:
        envs.step(memory["action"])  # an environment whose episode has ended is reset instead
        run.step = envs.total_steps
        run.log_episodes(envs)

        rows = agent.encoder.prepare_batch(envs.obs(), agent.device) | {
            "action": actions.from_env(envs.executed(memory["action"])),
            "reward": envs.reward,
            "first": envs.first,
            "last": envs.ended,
            "terminal": envs.terminated,
        }
        agent.track(rows)
        _, last_action, _ = memory["state"].split(policy.sizes, -1)
        last_action.copy_(envs.executed(last_action))
        memory["state"][envs.first] = 0
        memory["action"], memory["state"] = policy.act(rows, memory["state"], sample=True)
        latent, last_action, _ = memory["state"].split(policy.sizes, -1)

        updates_made = updates_earned(replay.count, args)
        replay.add(rows, latent)
        seeking = seeking and not replay.has_signal()
        if seeking:
            memory["action"] = torch.stack([held_or_random(actions, env).to(memory["action"]) for env in envs])
            last_action.copy_(memory["action"].reshape_as(last_action))

        agent.optimizer.param_groups[0]["lr"] = learning_rate(run.step, args)
        for _ in range(updates_made, updates_earned(replay.count, args)):
            context, batch, index = replay.sample(agent.device)
            states, metrics = agent.update(context, batch)
            common.require_finite(metrics, run.step)
            replay.refresh(index, states)
            if run.due("losses", args.log_every):
                run.log(metrics)

        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()

    if replay.count > 0 and updates_earned(replay.count, args) == 0:  # a run that had finished loads no rows
        remedy = "Raise --total-timesteps, or lower --start-windows, --batch-length or --num-envs."
        common.say(f"No update was made in {run.step} steps, so this run has learned nothing. {remedy}")


def learning_rate(step: int, args: Args) -> float:
    """At a constant rate the weights jitter, which is most of a small model's error."""
    steps_per_update = args.action_repeat * args.batch_size * args.batch_length / args.train_ratio
    anneal_from = FULL_RATE_UPDATES * steps_per_update
    step = min(step, args.total_timesteps)
    if not args.anneal_lr or step <= anneal_from:
        return args.lr
    return args.lr * (args.total_timesteps - step) / (args.total_timesteps - anneal_from)


def held_or_random(actions: common.BoxActions | common.DiscreteActions, env: common.Recorder) -> Tensor:
    """Repeat the last action with a probability that differs by episode. Noise alone seldom gets a body far."""
    persistence = (env.episode_seed or 0) % 10 / 10
    if env.action is not None and torch.rand(()) < persistence:
        return env.action
    return actions.random()


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, **PRESETS)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        common.use_tf32(run.device)
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
        with common.make_env(args) as env:  # anew, with the chosen action repeat
            agent = run.build(Dreamer, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            run.finish(common.evaluate(player, args))

        policy = Policy(agent)
        latent_size, action_size, _ = policy.sizes
        facts = {"state_size": sum(policy.sizes), "last_action": [latent_size, latent_size + action_size]}
        return common.conclude(run, env, player, policy, facts | agent.actor.actions.facts)


if __name__ == "__main__":
    train(common.parse_args(Args, None, **PRESETS))
