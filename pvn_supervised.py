"""PVN: a drone reads an instruction, predicts where on its map to pass and to stop, and flies there.

    python pvn_supervised.py --run-dir runs/pvn              # makes the data, trains both stages, flies unseen layouts
    python pvn_supervised.py --evaluate runs/pvn/last.pt --instruction "go behind the yellow cone"
    python pvn_supervised.py --dataset lani/configs          # human instructions

Papers: Blukis et al., Mapping Navigation Instructions to Continuous Control Actions with Position-Visitation
Prediction, CoRL 2018, https://arxiv.org/abs/1811.04179; and Learning to Map Natural Language Instructions to Physical
Quadcopter Control using Simulated Flight, CoRL 2019, https://arxiv.org/abs/1910.09664, whose model this is.
Departures (docs/pvn_supervised.md has the reasons):
- The start frame is centred on the arena, and LingUNet also reads the coverage and the coordinates.
- The grounding filter is unconstrained, and probabilities, not logits, are moved between frames.
- Small networks, and a few frames from each of several episodes per update. `--preset paper` has the authors' sizes.

The file reads: geometry, stage 1, its targets and losses, stage 2, flying, loop. Scores follow.
Shapes: B episodes, T frames, C channels, E text; a map is (..., x, y) or (..., forward, left); a pose is (x, y, yaw).
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Count, Fraction, NonNegative, Positive, Size, Whole, require
from folio_envs.drone.checkpoints import check_sizes, read_pvn, shared_flags, stored_init
from folio_envs.drone.data import Data, Lexicon, in_groups
from folio_envs.drone.flight import Flight
from folio_envs.drone.scene import SIDE, Task
from folio_envs.drone.scores import Best, baselines, flying_scores
from folio_envs.drone.showing import check_outputs, flights_to_show, show

Tensors = dict[str, Tensor]
Stage = Literal["control", "overhead", "visitation"]
Module = Literal["text", "image", "real_image", "overhead", "grounding", "lingunet", "heads", "controller"]
SHARED = {"text", "grounding", "lingunet", "heads"}  # what reads a map, whichever network made it


@dataclass
class SharedArgs(common.RunArgs):
    """The task and the model, which every phase of training has."""

    env: str = "folio_envs:Drone-v0"  # Gymnasium id of the simulator, or of your subclass of it
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"two_clauses": 0.5}' or '{"split": "compositional"}'
    init: str = ""  # initialise from this checkpoint, of any PVN script
    eval_episodes: Count = 500  # held-out episodes in the final evaluation
    dev_episodes: Count = 200  # episodes in each evaluation on the dev (validation) split

    # The data
    dataset: str = ""  # the LANI corpus's folder; by default, templated instructions on random layouts
    layouts: Whole = 0  # train on at most this many layouts; 0 is all
    part: Literal["all", "major", "minor"] = "all"  # or on the first 80% of them, or on the last 20%
    ablate: Literal["nothing", "text", "images", "pairing"] = "nothing"  # blank one, or fly another task's instruction
    instruction: str = ""  # with --evaluate: follow this instruction, and record a video

    # The model
    word_size: Size = 24  # size of the word embeddings
    text_size: Size = 48  # E, the LSTM's hidden size
    channels: Size = 16  # C, channels of the image CNN and of the semantic map
    image_layers: Size = 4  # convolutional layers of the image CNN
    blend: Fraction = 0.5  # λ, how much of a cell in view each frame replaces
    map_cells: Size = 32  # cells across the start frame's map, a multiple of 2 to the power of --levels
    levels: Size = 4  # levels of LingUNet
    level_convs: Size = 1  # convolutions in each level
    units: Size = 24  # LingUNet's channels; the text-conditioned filters give half as many
    unobserved: bool = True  # predict "somewhere not yet seen" too; without it this is the 2018 model
    blur: Positive = 1.0  # σ of the targets' Gaussian blur, in cells of the world map
    stop_threshold: Fraction = 0.5  # stop when P(stop) exceeds this

    # A batch for stage 1
    batch_size: Count = 8  # B, episodes per update
    frames: Count = 4  # T, frames from each episode: the first, and random later ones
    plan_every: Count = 3  # predict at the first of those frames, and at this interval after it
    yaw_noise: NonNegative = 0.2  # data augmentation: σ of the start frame's random rotation, in radians

    UNSTORED = ("instruction",)


@dataclass
class Args(SharedArgs, common.RunArgs):
    """PVN, by supervised learning from the oracle's demonstrations. Rerun a command to resume its run."""

    total_timesteps: Whole = 0  # training budget, in updates; 0 is all stages, and more lengthens the last
    preset: Literal["paper", "two-clauses"] | None = None  # paper is the authors' hyperparameters; flags override
    eval_every: Whole = 500  # an epoch: updates between evaluations on the dev split, which choose best.pt
    keep_every: Whole = 500  # updates between numbered copies of the weights

    stages: tuple[Stage, ...] = ("control", "visitation")  # in order: stage 2, top-down pretraining, stage 1
    control_updates: Count = 2000  # gradient steps of stage 2, the controller
    overhead_updates: Count = 1500  # gradient steps of top-down pretraining
    visitation_updates: Count = 5000  # gradient steps of stage 1, visitation prediction
    lr: Positive = 3e-3  # learning rate
    anneal_lr: bool = True  # in each stage, warm it up over 50 updates, and anneal it to 0 over the last 40%
    modules: tuple[Module, ...] = ()  # modules to load from --init; none means all
    freeze: tuple[Module, ...] = ()  # modules whose weights are frozen


LaterArgs = TypeVar("LaterArgs", bound=SharedArgs)
PAPER: dict[str, Any] = {
    "env_kwargs": '{"width": 128}', "word_size": 50, "text_size": 50, "channels": 32, "image_layers": 13, "blend": 0.2,
    "map_cells": 64, "levels": 5, "level_convs": 2, "units": 48, "blur": 1 / 3, "batch_size": 1, "frames": 35,
    "plan_every": 5, "yaw_noise": 1.0, "lr": 1e-3, "anneal_lr": False, "eval_every": 20_000, "keep_every": 20_000,
    "control_updates": 60_000, "visitation_updates": 400_000,
}  # fmt: skip
TWO_CLAUSES: dict[str, Any] = {
    "env_kwargs": '{"two_clauses": 1}', "stages": ("control", "overhead", "visitation"), "text_size": 96, "units": 32,
    "control_updates": 4000, "overhead_updates": 16_000, "visitation_updates": 8000, "eval_every": 2000,
}  # fmt: skip
PRESETS = {"paper": PAPER, "two-clauses": TWO_CLAUSES}


# ---- Geometry: a map is a square of cells, centred on a pose and turned with it ----

CELLS = 32  # across the world map, which covers the arena; its SIDE, L, is 4.7 metres
CELL, NEAR = SIDE / CELLS, 0.1 * SIDE  # a stop within NEAR of the goal is a success
START_SIDE = 1.42 * SIDE  # so that the start frame holds the whole arena however it is turned
LEASH = 2  # a training flight ends once it is this many metres from its path


def to_body(points: Tensor, pose: Tensor) -> Tensor:
    """World coordinates to metres forward and left. (B, ..., 2), (B, 3) -> (B, ..., 2)"""
    return ((points.flatten(1, -2) - pose[:, None, :2]) @ rotation(pose)).view(points.shape)


def rotation(pose: Tensor) -> Tensor:
    cos, sin = pose[:, 2].cos(), pose[:, 2].sin()
    return torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)


def ticks(cells: int, side: float, like: Tensor) -> Tensor:
    """The centres of the cells along one axis, from the map's middle."""
    return side * ((torch.arange(cells, device=like.device) + 0.5) / cells - 0.5)


def cell_centres(frame: Tensor, cells: int, side: float) -> Tensor:
    """In world coordinates. (B, 3) -> (B, cells, cells, 2)"""
    offsets = torch.cartesian_prod(*[ticks(cells, side, frame)] * 2)
    return (frame[:, None, :2] + offsets @ rotation(frame).mT).view(-1, cells, cells, 2)


def arena_frame(yaw: Tensor) -> Tensor:
    """Centred on the arena. At yaw 0 it is the world map's. (B,) -> (B, 3)"""
    return F.pad(yaw[:, None], (2, 0), value=SIDE / 2)


def world_cells(like: Tensor) -> Tensor:
    return cell_centres(arena_frame(like.new_zeros(1)), CELLS, SIDE).expand(len(like), -1, -1, -1)


def sample(maps: Tensor, at: Tensor, outside: str = "zeros") -> Tensor:
    """Bilinear, where -1 and 1 are the edges of each axis. (B, C, X, Y), (B, H, W, 2) -> (B, C, H, W)"""
    return F.grid_sample(maps, at.flip(-1), padding_mode=outside, align_corners=False)


def read_world(maps: Tensor, points: Tensor, outside: str = "zeros") -> Tensor:
    return sample(maps, 2 * points / SIDE - 1, outside)


def to_world(visits: Tensor, frame: Tensor) -> Tensor:
    """Probabilities, from the start frame to the world map. Their sum is kept, and so is P(∅) = 1 - sum."""
    moved = sample(visits, to_body(world_cells(frame), frame) / (START_SIDE / 2))
    return moved * visits.sum((2, 3), keepdim=True) / moved.sum((2, 3), keepdim=True).clamp(min=1e-12)


def project(pose: Tensor, camera: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For each world cell: its (row, column) in the image from -1 to 1, M if it is in view, N if in the blind spot."""
    forward, left = to_body(world_cells(pose), pose).unbind(-1)
    cos, sin = math.cos(camera.pitch), math.sin(camera.pitch)
    depth, below = forward * cos + camera.altitude * sin, camera.altitude * cos - forward * sin
    on_plane = torch.stack([below / camera.height, -left / camera.width], -1)
    pixel = 2 * camera.focal * on_plane / depth.clamp(min=1e-6)[..., None]
    in_view = (depth > 0) & (pixel.abs() < 1).all(-1)

    distance, ahead = forward.hypot(left), left.abs() < forward * camera.width / (2 * camera.focal)
    blind = (distance < 2 * CELL) | (ahead & (distance < 8 * CELL))
    return pixel, in_view[:, None].float(), blind[:, None].float()


# ---- Stage 1: from text and images to where the drone should pass and stop ----


class Trainable(nn.Module):
    """A network that a run may leave out. `trained` says whether it means anything."""

    def __init__(self) -> None:
        super().__init__()
        self.trained = nn.Buffer(torch.tensor(False))


class TextEncoder(nn.Module):
    """Token 0 is padding and 1 an unknown word. The lexicon lies in a buffer, so that a checkpoint carries it."""

    def __init__(self, lexicon: Lexicon, args: SharedArgs) -> None:
        super().__init__()
        self.lexicon = nn.Buffer(torch.tensor(list(json.dumps(lexicon).encode()), dtype=torch.uint8))
        self.embed = nn.Embedding(2 + len(lexicon.words), args.word_size, padding_idx=1)  # the unknown stays at 0
        self.lstm = nn.LSTM(args.word_size, args.text_size, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        """e, the output at the last real token. (B, words) -> (B, E)"""
        outputs, _ = self.lstm(self.embed(tokens))
        return outputs[torch.arange(len(tokens)), (tokens > 0).sum(1) - 1]


class ImageNet(Trainable):
    def __init__(self, stride: int, args: SharedArgs) -> None:
        super().__init__()
        margin, width = (stride + 1) // 2, args.channels  # this kernel centres each feature on its patch
        self.first = nn.Conv2d(3, width, stride + 2 * margin, stride, margin)
        spreads = [1 + layer % 2 for layer in range(args.image_layers - 1)]
        self.rest = nn.ModuleList(nn.Conv2d(width, width, 3, padding=spread, dilation=spread) for spread in spreads)

    def forward(self, images: Tensor) -> Tensor:
        """(..., H, W, 3) uint8 -> (..., C, H / stride, W / stride)"""
        x = F.layer_norm(images.flatten(0, -4).float(), images.shape[-3:])
        x = self.first(x.permute(0, 3, 1, 2))
        for conv in self.rest:
            x = x + conv(F.leaky_relu(x))
        return x.unflatten(0, images.shape[:-3])


class Memory(NamedTuple):
    map: Tensor  # S, (..., C, 32, 32)
    coverage: Tensor  # B, 1 where the ground has been observed, (..., 1, 32, 32)


def accumulate(memory: Memory | None, features: Tensor, pose: Tensor, camera: Any, blend: float) -> Memory:
    """Add one frame's features to the semantic map: S ← (1 - λM) S + λM F, and B ← min(1, B + M + N)."""
    pixel, in_view, blind = project(pose, camera)
    projected, observed = in_view * sample(features, pixel), in_view.maximum(blind)
    if memory is None:
        return Memory(projected, observed)
    return Memory(memory.map.lerp(projected, blend * in_view), memory.coverage.maximum(observed))


class Grounding(nn.Module):
    """The logits of R = sigmoid(K S + b), where the text gives K and b. The first is trained to mean "mentioned"."""

    def __init__(self, args: SharedArgs) -> None:
        super().__init__()
        self.filter = nn.Linear(args.text_size, 3 * (args.channels + 1))

    def forward(self, maps: Tensor, text: Tensor) -> Tensor:
        weights = self.filter(text).view(len(text), 3, -1)
        return filtered(maps, weights[..., 1:]) + weights[..., :1, None]


def filtered(maps: Tensor, kernel: Tensor) -> Tensor:
    """A 1 x 1 convolution with a kernel per episode. (B, C, H, W), (B, D, C) -> (B, D, H, W)"""
    return (kernel @ maps.flatten(2)).unflatten(2, maps.shape[2:])


def conv_block(inputs: int, outputs: int, stride: int = 1, convs: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.LeakyReLU()]
    for _ in range(convs - 1):
        layers += [nn.Conv2d(outputs, outputs, 3, 1, 1), nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.GroupNorm(outputs, outputs, affine=False))  # instance norm, by a quicker kernel


class LingUNet(nn.Module):
    """A U-Net whose skip connections pass through filters made from the text (Misra et al., EMNLP 2018)."""

    def __init__(self, args: SharedArgs) -> None:
        super().__init__()
        inputs, wide, narrow, convs = args.channels + 6, args.units, math.ceil(args.units / 2), args.level_convs
        levels, joined = range(args.levels), narrow + wide
        self.down = nn.ModuleList(conv_block(wide if k else inputs, wide, 2, convs) for k in levels)
        self.filters = nn.ModuleList(nn.Linear(args.text_size, narrow * wide) for _ in levels)
        self.up = nn.ModuleList(conv_block(joined if k else narrow, wide, 1, convs) for k in levels[:-1])
        self.cells = nn.Sequential(nn.Conv2d(joined, 2 * 4, 3, padding=1), nn.PixelShuffle(2))
        self.unobserved = nn.Conv2d(joined, 2, 3, padding=1) if args.unobserved else None

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        """Log-probabilities of path and goal, over the cells and lastly ∅. (B, C + 6, n, n) -> (B, 2, n² + 1)

        Beside the map's C channels, x has three of grounding, the coverage and two coordinates.
        """
        text, skips = F.normalize(text), []
        for down, make_kernel in zip(self.down, self.filters, strict=True):
            x = down(x)
            skips.append(filtered(x, F.normalize(make_kernel(text)).view(len(x), -1, x.shape[1])))

        y = skips.pop()
        for up in self.up:
            y = torch.cat([skips.pop(), F.interpolate(up(y), scale_factor=2)], 1)

        cells = self.cells(y).flatten(2)
        elsewhere = y.new_full((len(y), 2), -1e4)
        if self.unobserved is not None:
            elsewhere = self.unobserved(y).mean((2, 3)) + math.log(cells.shape[2])  # at first, as likely as all cells
        return torch.cat([cells, elsewhere[..., None]], 2).log_softmax(2)


class PVN(nn.Module):
    def __init__(self, data: Data, args: SharedArgs) -> None:
        super().__init__()
        halves = args.map_cells.bit_length() > args.levels + 1 and not args.map_cells % 2**args.levels
        problem = "--levels must be at least 2, and --map-cells must halve that many times to 2 or more."
        require(args.levels >= 2 and halves, problem)
        self.args, self.camera, classes = args, data.world.camera, len(data.lexicon.classes)

        self.text = TextEncoder(data.lexicon, args)
        self.image = ImageNet(self.camera.width // 32, args)
        self.real_image = ImageNet(self.camera.width // 32, args)  # for pvn_bidomain.py's second domain
        self.overhead = ImageNet(2, args)
        self.grounding, self.lingunet = Grounding(args), LingUNet(args)
        self.heads = nn.ModuleDict(
            {"object": nn.Linear(args.channels, classes), "language": nn.Linear(args.text_size, classes)}
        )
        self.controller = Controller()
        self.to(data.device)
        if args.compile:
            self.lingunet.compile()

    @property
    def source(self) -> str:
        """What the map is best made from. With neither network trained, the true distributions stand in."""
        return "images" if self.image.trained else "overhead" if self.overhead.trained else "targets"

    def stage_one(self) -> nn.Module:
        return nn.ModuleList([self.text, self.image, self.real_image, self.grounding, self.lingunet, self.heads])

    def eyes(self, style: str) -> ImageNet:
        return self.real_image if style == "real" and self.real_image.trained else self.image

    def remember(self, features: Tensor, poses: Tensor) -> Memory:
        """The memory at each of P planning steps. (B, T, C, H, W), (B, T, 3) -> (B, P, ...)"""
        memory, history = None, []
        for frame, pose in zip(features.unbind(1), poses.unbind(1), strict=True):
            memory = accumulate(memory, frame, pose, self.camera, self.args.blend)
            history.append(memory)
        return Memory(*(torch.stack(column, 1) for column in zip(*history[:: self.args.plan_every], strict=True)))

    def survey(self, pictures: Tensor) -> Memory:
        """Top-down pretraining's memory: the whole arena at once."""
        maps = self.overhead(pictures)
        return Memory(maps, torch.ones_like(maps.narrow(-3, 0, 1)))

    def predict(self, text: Tensor, memory: Memory, start: Tensor) -> tuple[Tensor, Tensor]:
        """LingUNet's output in the start frame, from which "left" and "behind" are meant; and R's logits."""
        grounding = self.grounding(memory.map, text)
        points = cell_centres(arena_frame(start[:, 2]), self.args.map_cells, START_SIDE)
        features = read_world(torch.cat([memory.map, grounding.sigmoid()], 1), points)
        coordinates = to_body(points, start).movedim(-1, 1) / SIDE
        inputs = torch.cat([features, read_world(memory.coverage, points), coordinates], 1)
        return self.lingunet(inputs, text), grounding

    @torch.no_grad()
    def fly(self, data: Data, tasks: Sequence[Task], style: str) -> list[Flight]:
        """Both stages together: at each step, predict the two distributions anew, and act on them."""
        flights = []
        for group in in_groups(tasks):
            fleet = Fleet(self, data, group, style, self.source)
            while fleet.flying:
                fleet.step(self.controller.act(fleet.look(), self.args.stop_threshold))
            flights += fleet.flights
        return flights


def as_map(log_visits: Tensor) -> Tensor:
    """The cells' probabilities. ∅ has what they lack of 1. (B, 2, n² + 1) -> (B, 2, n, n)"""
    return log_visits[..., :-1].exp().unflatten(2, (math.isqrt(log_visits.shape[2]), -1))


# ---- Its targets and losses ----


def true_visits(path: Tensor, coverage: Tensor, frame: Tensor, args: SharedArgs) -> Tensor:
    """d* B: a Gaussian round each point of the path, and round its last, where observed. -> (B, 2, n, n)"""
    offsets = to_body(path, frame)[..., None] - ticks(args.map_cells, START_SIDE, path)  # (B, points, 2, n)
    forward, left = (-0.5 * (offsets / (args.blur * CELL)).square()).softmax(-1).unbind(2)
    each_point = forward.mT @ left / path.shape[1]
    visits = torch.stack([each_point, forward[:, -1, :, None] * left[:, -1, None]], 1)

    observed = read_world(coverage, cell_centres(frame, args.map_cells, START_SIDE), outside="border")
    return visits * observed if args.unobserved else visits


def unseen(visits: Tensor) -> Tensor:
    """P(∅). (B, 2, n, n) -> (B, 2)"""
    return (1 - visits.sum((2, 3))).clamp(min=0)


def visitation_loss(log_visits: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy over the cells and ∅, summed over the path and goal visitation distributions."""
    return -(torch.cat([target.flatten(2), unseen(target)[..., None]], 2) * log_visits).sum((1, 2)).mean()


def planning_losses(agent: PVN, batch: Tensors, memory: Memory, yaw_noise: float) -> tuple[Tensors, Tensors]:
    """The losses, and what the accuracies need, at each of the memory's (B, P) planning steps."""
    steps = memory.map.shape[1]
    memory = Memory(*(part.flatten(0, 1) for part in memory))
    text = agent.text(batch["tokens"]).repeat_interleave(steps, 0)
    names = "start", "path", "landmarks", "classes", "mentioned"
    start, path, landmarks, classes, mentioned = (batch[name].repeat_interleave(steps, 0) for name in names)

    start[:, 2] += yaw_noise * torch.randn_like(start[:, 2])
    frame = arena_frame(start[:, 2])
    log_visits, grounding = agent.predict(text, memory, start)
    target = true_visits(path, memory.coverage, frame, agent.args)

    def at_landmarks(maps: Tensor) -> Tensor:
        """(B, C, 32, 32) -> (B, landmarks, C)"""
        return read_world(maps, landmarks[:, None])[:, :, 0].mT

    observed = at_landmarks(memory.coverage)[..., 0] > 0.5
    weight = observed / observed.sum().clamp(min=1)
    naming = F.cross_entropy(agent.heads["object"](at_landmarks(memory.map)).mT, classes, reduction="none")
    says_mentioned = at_landmarks(grounding)[..., 0]
    noticing = F.binary_cross_entropy_with_logits(says_mentioned, mentioned.gather(1, classes), reduction="none")

    losses = {
        "visitation": visitation_loss(log_visits, target),
        "object": (weight * naming).sum(),
        "grounding": (weight * noticing).sum(),
        "language": F.binary_cross_entropy_with_logits(agent.heads["language"](text), mentioned),
        "sparsity": memory.map.abs().mean(),
    }
    return losses, {"log_visits": log_visits, "frame": frame, "goal": path[:, -1], "coverage": memory.coverage}


def perception_losses(
    agent: PVN, data: Data, flights: Sequence[Flight], source: str, style: str
) -> tuple[Tensors, Tensors]:
    """Stage 1 on a batch of flights, or its top-down pretraining."""
    if source == "overhead":
        tasks = [flight.task for flight in flights]
        memory = agent.survey(data.overheads(tasks)[:, None])
        losses, outputs = planning_losses(agent, data.describe(tasks), memory, 0.5 * agent.training)
        auxiliary = {key: 0.1 * losses[key] for key in ("object", "grounding")}
        return {"visitation": losses["visitation"]} | auxiliary, outputs

    batch = data.batch(flights, style)
    features = agent.eyes(style)(batch["images"])
    memory = agent.remember(features, batch["poses"])
    losses, outputs = planning_losses(agent, batch, memory, agent.args.yaw_noise * agent.training)
    return losses, outputs | {"features": features}


# ---- Stage 2: from the two distributions to an action. It never sees text or images ----

CROP = 16


def local_view(visits: Tensor, coverage: Tensor, pose: Tensor) -> Tensor:
    """From the drone: the distributions near by, what is unobserved and the fence far and wide, and P(∅). -> (B, V)"""
    near = 30 * read_world(visits, cell_centres(pose, CROP, CROP * CELL))
    fence = F.pad(torch.zeros_like(coverage[..., 2:, 2:]), (1, 1, 1, 1), value=1)
    far = read_world(F.avg_pool2d(torch.cat([1 - coverage, fence], 1), 4), cell_centres(pose, CROP, 2 * SIDE))
    return torch.cat([near.flatten(1), far.flatten(1), unseen(visits)], 1)


def finite(values: Tensor, what: str) -> Tensor:
    require(values.isfinite().all(), f"{what} is not finite. Try lower learning rates, in a new run.")
    return values


class Trunk(nn.Module):
    """(B, V) -> (B, 32)"""

    def __init__(self) -> None:
        super().__init__()
        self.near, self.far = conv_block(2, 4, 2), conv_block(2, 4, 2)
        self.code = nn.Buffer(torch.randn(16))  # spreads each P(∅) over 16 inputs, or the maps would drown it
        size = 2 * CROP**2 + 2 * 16
        self.first, self.second = nn.Linear(size, 32), nn.Linear(size + 32, 32)

    def forward(self, view: Tensor) -> Tensor:
        near, far = view[:, :-2].unflatten(1, (2, 2, CROP, CROP)).unbind(1)
        parts = self.near(near), self.far(far), (1 - 2 * view[:, -2:, None]) * self.code
        x = torch.cat([part.flatten(1) for part in parts], 1)
        return F.leaky_relu(self.second(torch.cat([x, F.leaky_relu(self.first(x))], 1)))


class Controller(Trainable):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.head, self.spread = Trunk(), nn.Linear(32, 3), nn.Linear(32, 2)
        nn.init.zeros_(self.spread.weight)
        nn.init.constant_(self.spread.bias, -1.25)  # σ = 0.25. Behaviour cloning leaves it there, for PPO

    def forward(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and standard deviation of speed and yaw rate, as fractions of their maxima, and the stop logit."""
        hidden = self.trunk(view)
        output = self.head(hidden)
        return output[:, :2], F.softplus(self.spread(hidden)), output[:, 2]

    def act(self, view: Tensor, threshold: float) -> Tensor:
        mean, _, stop = self(view)
        return torch.cat([finite(mean, "Stage 2's action"), (stop.sigmoid() > threshold)[:, None]], 1)


def control_loss(controller: Controller, view: Tensor, label: Tensor) -> Tensor:
    mean, _, stop = controller(view)
    return (mean - label[:, :2]).square().sum(1).mean() + F.binary_cross_entropy_with_logits(stop, label[:, 2])


def demonstrated_steps(agent: PVN, data: Data, flights: Sequence[Flight]) -> tuple[Tensor, Tensor]:
    """Every step's view of the true distributions, and the oracle's action."""
    lengths = [len(flight.poses) for flight in flights]
    batch = data.describe([flight.task for flight in flights])
    poses = data.tensor([pose for flight in flights for pose in flight.poses])
    owner = torch.arange(len(flights)).repeat_interleave(torch.tensor(lengths))

    _, in_view, blind = project(poses, agent.camera)
    coverage = torch.cat([part.cumsum(0).clamp(max=1) for part in (in_view + blind).split(lengths)])
    frame = arena_frame(batch["start"][owner, 2])
    visits = to_world(true_visits(batch["path"][owner], coverage, frame, agent.args), frame)
    labels = data.tensor([label for flight in flights for label in flight.labels]) / data.top_action
    return local_view(visits, coverage, poses), labels


# ---- Flying ----


class Fleet:
    """Flights stepped as one batch. Tensors have a row for each one still `flying`, and actions are normalised."""

    @torch.no_grad()
    def __init__(self, agent: PVN, data: Data, tasks: Sequence[Task], style: str, source: str) -> None:
        self.agent, self.data, self.style, self.source = agent, data, style, source
        self.flights = [data.world.begin(task) for task in tasks]
        self.flying, self.batch = list(self.flights), data.describe(tasks)
        self.batch |= {"text": agent.text(self.batch["tokens"]), "index": torch.arange(len(tasks), device=data.device)}
        self.memory = agent.survey(data.overheads(tasks)) if source == "overhead" else None

    @torch.no_grad()
    def look(self) -> Tensor:
        """Take in the current frames, predict `visits` on the world map, and return the controller's view."""
        agent, batch = self.agent, self.batch
        pose = self.data.tensor([flight.poses[-1] for flight in self.flying])
        frame = arena_frame(batch["start"][:, 2])
        if self.source != "overhead":
            features = pose.new_zeros(len(pose), 1, 1, 1)  # the true distributions need the coverage alone
            if self.source == "images":
                shots = [(flight.task, flight.poses[-1]) for flight in self.flying]
                features = agent.eyes(self.style)(self.data.images(shots, self.style))
            self.memory = accumulate(self.memory, features, pose, agent.camera, agent.args.blend)
        assert self.memory is not None

        if self.source == "targets":
            visits = true_visits(batch["path"], self.memory.coverage, frame, agent.args)
        else:
            visits = as_map(agent.predict(batch["text"], self.memory, batch["start"])[0])
        self.visits = finite(to_world(visits, frame), "Stage 1's prediction")
        return local_view(self.visits, self.memory.coverage, pose)

    def labels(self) -> Tensor:
        return self.data.tensor([flight.labels[-1] for flight in self.flying]) / self.data.top_action

    def step(self, actions: Tensor, leash: float = math.inf) -> None:
        """A flight also ends if it strays `leash` metres from its path."""
        for flight, action in zip(self.flying, (actions * self.data.top_action).tolist(), strict=True):
            flight.step(action)
        ended = [flight.done or flight.distance_from_path() > leash for flight in self.flying]
        going = [row for row, over in enumerate(ended) if not over]
        self.flying = [self.flying[row] for row in going]
        self.batch = {key: column[going] for key, column in self.batch.items()}
        self.memory = self.memory and Memory(*(part[going] for part in self.memory))


# ---- The loop ----


def schedule(args: Args) -> list[tuple[Stage, range]]:
    """Each stage, and its steps."""
    stages, first = [], 0
    for position, stage in enumerate(args.stages, 1):
        end = first + getattr(args, f"{stage}_updates")
        if position == len(args.stages):  # a larger budget lengthens the last stage
            end = max(end, args.total_timesteps)
        stages.append((stage, range(first, end)))
        first = end
    return stages


def learn(agent: PVN, data: Data, run: common.Run, args: Args) -> None:
    flies = "control" in args.stages or agent.controller.trained or not (args.video or args.render)
    require(flies, "With no stage 2 there is no flight to show. Add control to --stages, or drop --video and --render.")
    for name in args.freeze:
        agent.get_submodule(name).requires_grad_(False)
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, weight_decay=1e-7, fused=True)
    best = Best(run)
    run.start(data.env, agent, None, data.sources, optimizer=optimizer, best=best)

    while run.step < run.budget:
        stage, steps = next(entry for entry in schedule(args) if run.step in entry[1])
        rising = (run.step + 1 - steps.start) / 50
        falling = (steps.stop - run.step) / (0.4 * len(steps))
        optimizer.param_groups[0]["lr"] = args.lr * (min(1, rising, falling) if args.anneal_lr else 1)

        style = data.world.style
        flights = data.demonstrations(args.batch_size, style)
        if stage == "control":
            network: Trainable = agent.controller
            losses = {"control": control_loss(agent.controller, *demonstrated_steps(agent, data, flights))}
        else:
            network = agent.overhead if stage == "overhead" else agent.eyes(style)
            losses, _ = perception_losses(agent, data, flights, stage, style)
        metrics = descend(optimizer, losses)
        network.trained.fill_(True)
        if stage == "overhead" and not SHARED.issubset(args.freeze):  # they are leaving first-person features behind
            agent.image.trained.fill_(False)
        run.step += 1

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics)
        if run.due("epoch", args.eval_every) or run.step == run.budget:
            scores = assess(agent, data, data.held_out("dev", args.dev_episodes), stage, style)
            best.consider(scores, -scores["loss"] if stage == args.stages[-1] else -math.inf)
        run.checkpoint()


def total(losses: Tensors) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def descend(optimizer: torch.optim.Optimizer, losses: Tensors, most_norm: float = 5) -> Tensors:
    """One gradient step on the sum of the losses. Returns them under their tags."""
    optimizer.zero_grad()
    total(losses).backward()
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], most_norm)
    optimizer.step()
    return {f"losses/{name}": value.detach() for name, value in (losses | {"grad_norm": norm}).items()}


# ---- Scores ----


@torch.no_grad()
def assess(agent: PVN, data: Data, tasks: Sequence[Task], source: str, style: str) -> dict[str, float]:
    """The loss on the oracle's flights, and how well stage 1 places the goal.

    Later steps give the oracle's route away, so `goal_accuracy` is that of the first, over the goals observed then.
    """
    columns: dict[str, list[Tensor]] = {}
    agent.eval()
    with common.own_random_state(0):
        for group in in_groups(tasks, agent.args.batch_size):
            flights = [data.world.demonstrate(task, style) for task in group]
            if source == "control":
                rows = {"loss": control_loss(agent.controller, *demonstrated_steps(agent, data, flights))}
            else:
                losses, outputs = perception_losses(agent, data, flights, source, style)
                rows = {"loss": total(losses)} | goal_checks(outputs, len(group))
            for name, values in rows.items():
                columns.setdefault(name, []).append(values.flatten().float())
    agent.train()
    return {name: torch.cat(column).mean().item() for name, column in columns.items() if sum(map(len, column))}


def goal_checks(outputs: Tensors, episodes: int) -> Tensors:
    visits, goal, coverage = as_map(outputs["log_visits"]), outputs["goal"], outputs["coverage"]
    points = cell_centres(outputs["frame"], visits.shape[2], START_SIDE).flatten(1, 2)
    likeliest = visits[:, 1].flatten(1).argmax(1)
    right = (points[torch.arange(len(goal)), likeliest] - goal).norm(dim=1) < NEAR
    observed = read_world(coverage, goal[:, None, None], outside="border").flatten() > 0.5
    first = slice(None, None, len(goal) // episodes)
    return {
        "goal_accuracy": right[first][observed[first]],
        "goal_accuracy_all_steps": right,
        "unobserved_accuracy": (unseen(visits)[:, 1] > 0.5) != observed,
    }


def evaluate(agent: PVN, data: Data) -> dict[str, float]:
    """On unseen layouts, in the second domain if the agent has one. It scores as much as has been trained."""
    tasks, style = data.held_out(data.world.split, agent.args.eval_episodes), data.style_for(agent)
    scores = flying_scores(agent, data, tasks, style)
    if agent.source == "targets":
        common.say("Stage 1 has not been trained, so the controller is given the true distributions.")
        return scores | {"true_distributions": 1} | baselines(data, tasks)
    return scores | assess(agent, data, tasks, agent.source, style) | baselines(data, tasks)


# ---- Opening and closing a run, in every phase ----


def build(args: SharedArgs, device: torch.device | str = "cpu", modules: Sequence[str] = ()) -> tuple[PVN, Data]:
    """With the weights of --evaluate, or else the named modules of --init; none means all."""
    check_outputs(args)
    if not (args.evaluate or args.init):
        require(not modules, "--modules needs --init, the checkpoint to take them from.")
        data = Data(args, device)
        return PVN(data, args), data

    path, modules = Path(args.evaluate or args.init).expanduser(), () if args.evaluate else modules
    saved = read_pvn(path)
    if not modules:
        check_sizes(args, saved["args"], path)

    lexicon = Lexicon(*json.loads(bytes(saved["networks"]["text"]["lexicon"].tolist())))
    data = Data(args, device, lexicon if not modules or "text" in modules else None)
    data.sources.append(Path(__file__))  # a later phase's default directory follows this file too
    agent = PVN(data, args)
    taken = nn.ModuleDict({name: agent.get_submodule(name) for name in modules}) if modules else agent
    common.load_weights(taken, path)
    if modules and not SHARED.issubset(modules):  # features alone, with nothing trained to read them
        for network in (agent.image, agent.real_image, agent.overhead):
            network.trained.fill_(False)
    return agent, data


def with_start(args: LaterArgs) -> LaterArgs:
    """For a later phase with no --init: this script's default run, with the shared flags that the user gave."""
    args = common.resolve(args)
    check_outputs(args)
    if args.init or args.evaluate:
        return args
    if init := stored_init(args):
        return replace(args, init=init)

    first = common.resolve(Args(**shared_flags(args, SharedArgs)))
    data = Data(first)
    folder = common.run_dir.default_dir(first, [*data.env.modules, *data.sources])
    common.say(f"There is no --init, so this starts from pvn_supervised.py's run in {folder}, finishing it if need be.")
    with redirect_stdout(sys.stderr):
        train(first)
    return replace(args, init=str(folder / "last.pt"))


def conclude(agent: PVN, data: Data, run: common.Run, also: dict[str, float], plot: str) -> dict[str, float]:
    """Score, show and report. The user's own sentence has no known goal, so its result is where the drone stopped."""
    flights = flights_to_show(agent, data)
    if agent.args.instruction:
        run.finish(dict(zip(("stop_x", "stop_y"), flights[0].poses[-1], strict=False)))
    elif not run.result:
        run.finish(evaluate(agent, data) | also)
    show(agent, data, flights, run.dir)
    return run.report(plot)


def check_stages(args: Args) -> None:
    require(0 < len(args.stages) == len(set(args.stages)), "--stages must name one or more, each once.")
    trains = {"control": {"controller"}, "overhead": SHARED | {"overhead"}, "visitation": SHARED | {"image"}}
    for stage in args.stages:
        require(trains[stage] - set(args.freeze), f"--freeze leaves {stage} nothing to train. Drop it from --stages.")


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, **PRESETS)
    check_stages(args)
    _, last_steps = schedule(args)[-1]
    with common.Run(args, budget=args.total_timesteps or last_steps.stop, keep_best=False) as run:
        agent, data = build(args, run.device, args.modules)
        if args.evaluate:
            run.load(agent, args.evaluate)
        else:
            learn(agent, data, run, args)
        return conclude(agent, data, run, {}, plot="dev/loss")


if __name__ == "__main__":
    train(common.parse_args(Args, None, **PRESETS))
