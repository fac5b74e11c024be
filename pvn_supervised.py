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

The file reads: geometry, stage 1, its targets and losses, stage 2, flying, loop. Scores, checkpoints and the
opening and closing of a run follow; the later phases import them.
Shapes: B episodes, T frames, C channels, E text; a map is (..., x, y) or (..., forward, left); a pose is (x, y, yaw).
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tyro.constructors import PrimitiveConstructorSpec

import common
from common import Count, Fraction, Layers, NonNegative, Positive, Size, Whole, require
from folio_envs.drone.data import Data, Lexicon, in_groups, words_in
from folio_envs.drone.flight import Flight
from folio_envs.drone.scene import SIDE, Task
from folio_envs.drone.scores import baselines, flight_scores, summarise
from folio_envs.drone.showing import record, show_live, task_showing

Tensors = dict[str, Tensor]
Stage = Literal["control", "overhead", "visitation"]
Module = Literal["text", "image", "real_image", "overhead", "grounding", "lingunet", "heads", "controller"]
SHARED = {"text", "grounding", "lingunet", "heads"}  # what reads a map, whichever network made it


def only_one(folders: list[str]) -> str:
    if len(folders) != 1:
        raise ValueError(f"PVN reads one corpus, not {len(folders)}. Name one folder, once.")
    return folders[0]


Corpus = Annotated[str, PrimitiveConstructorSpec("*", "DIR", only_one, lambda x: isinstance(x, str), lambda x: [x])]


@dataclass
class SharedArgs(common.RunArgs):
    """The task and the model, which every phase of training has."""

    env: str = "folio_envs:Drone-v0"  # Gymnasium id of the simulator, or of your subclass of it
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"two_clauses": 0.5}' or '{"split": "compositional"}'
    init: str = ""  # initialise from this checkpoint, of any PVN script
    eval_episodes: Count = 500  # held-out episodes in the final evaluation
    dev_episodes: Count = 200  # episodes in each evaluation on the dev (validation) split
    instruction: str = ""  # with --evaluate: follow this instruction, and record a video

    # The data
    dataset: Corpus = ""  # the LANI corpus's folder; by default, templated instructions on random layouts
    layouts: Whole = 0  # train on at most this many layouts; 0 is all
    part: Literal["all", "major", "minor"] = "all"  # or on the first 80% of them, or on the last 20%
    variety: Fraction = 1.0  # how much the second domain's light, floor, clutter and viewpoint vary; 0 is one look
    ablate: Literal["nothing", "text", "images", "pairing"] = "nothing"  # blank one, or fly another task's instruction

    # The model
    word_size: Size = 24  # size of the word embeddings
    text_size: Size = 48  # E, the LSTM's hidden size
    channels: Size = 16  # C, channels of the image CNN and of the semantic map
    image_layers: Layers = 4  # convolutional layers of the image CNN
    blend: Fraction = 0.5  # λ, how much of a cell in view each frame replaces
    map_cells: Size = 32  # cells across the start frame's map, a multiple of 2 to the power of --levels
    levels: Layers = 4  # levels of LingUNet
    level_convs: Layers = 1  # convolutions in each level
    units: Size = 24  # LingUNet's channels; the text-conditioned filters give half as many
    unobserved: bool = True  # predict "somewhere not yet seen" too; without it this is the 2018 model
    blur: Positive = 1.0  # σ of the targets' Gaussian blur, in cells of the world map
    stop_threshold: Fraction = 0.5  # stop when P(stop) exceeds this

    # A batch for stage 1
    batch_size: Count = 8  # B, episodes per update
    frames: Count = 4  # T, frames from each episode: the first, and random later ones
    plan_every: Count = 3  # predict at the first of those frames, and at this interval after it
    yaw_noise: NonNegative = 0.2  # data augmentation: σ of the start frame's random rotation, in radians

    UNSTORED: ClassVar[tuple[str, ...]] = ("instruction",)
    REPEATABLE: ClassVar[tuple[str, ...]] = ("dataset",)  # so that `only_one` sees every folder

    def __post_init__(self) -> None:
        if self.instruction:
            self.video = True

    def fitted_defaults(self) -> dict[str, Any]:
        """A second domain that --init has learned stays as it was."""
        start = Path(self.init).expanduser()
        learned = self.init and read_pvn(start)["networks"]["real_image"]["trained"]
        return common.as_trained(start, "variety") if learned else {}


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
CELL = SIDE / CELLS
NEAR = 0.1 * SIDE  # a stop this close to the goal is a success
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
    axis = ticks(cells, side, frame)
    offsets = torch.cartesian_prod(axis, axis)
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
    depth = forward * cos + camera.altitude * sin
    below = camera.altitude * cos - forward * sin
    on_plane = torch.stack([below / camera.height, -left / camera.width], -1)
    pixel = 2 * camera.focal * on_plane / depth.clamp(min=1e-6)[..., None]
    in_view = (depth > 0) & (pixel.abs() < 1).all(-1)

    distance = forward.hypot(left)
    ahead = left.abs() < forward * camera.width / (2 * camera.focal)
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
        last = (tokens > 0).sum(1) - 1
        return outputs[torch.arange(len(tokens)), last]


class ImageNet(Trainable):
    def __init__(self, stride: int, args: SharedArgs) -> None:
        super().__init__()
        width = args.channels
        margin = (stride + 1) // 2  # this kernel centres each feature on its patch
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
    projected = in_view * sample(features, pixel)
    observed = in_view.maximum(blind)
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
        bias, kernel = weights[..., :1], weights[..., 1:]
        return filtered(maps, kernel) + bias[..., None]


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
        wide = args.units
        narrow = math.ceil(args.units / 2)
        joined = narrow + wide  # a filtered skip connection, and what comes up from below
        down_inputs = [args.channels + 6] + [wide] * (args.levels - 1)
        up_inputs = [narrow] + [joined] * (args.levels - 2)

        self.down = nn.ModuleList(conv_block(inputs, wide, 2, args.level_convs) for inputs in down_inputs)
        self.filters = nn.ModuleList(nn.Linear(args.text_size, narrow * wide) for _ in range(args.levels))
        self.up = nn.ModuleList(conv_block(inputs, wide, 1, args.level_convs) for inputs in up_inputs)
        self.cells = nn.Sequential(nn.Conv2d(joined, 2 * 4, 3, padding=1), nn.PixelShuffle(2))
        self.unobserved = nn.Conv2d(joined, 2, 3, padding=1) if args.unobserved else None

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        """Log-probabilities of path and goal, over the cells and lastly ∅. (B, C + 6, n, n) -> (B, 2, n² + 1)

        Beside the map's C channels, x has three of grounding, the coverage and two coordinates.
        """
        text = F.normalize(text)
        skips = []
        for down, make_kernel in zip(self.down, self.filters, strict=True):
            x = down(x)
            kernel = F.normalize(make_kernel(text)).view(len(x), -1, x.shape[1])
            skips.append(filtered(x, kernel))

        y = skips.pop()
        for up in self.up:
            y = torch.cat([skips.pop(), F.interpolate(up(y), scale_factor=2)], 1)

        cells = self.cells(y).flatten(2)
        if self.unobserved is None:
            elsewhere = y.new_full((len(y), 2), -1e4)
        else:
            elsewhere = self.unobserved(y).mean((2, 3)) + math.log(cells.shape[2])  # at first, as likely as all cells
        return torch.cat([cells, elsewhere[..., None]], 2).log_softmax(2)


class PVN(nn.Module):
    def __init__(self, data: Data, args: SharedArgs) -> None:
        super().__init__()
        self.args = args
        self.camera = data.world.camera
        classes = len(data.lexicon.classes)

        self.text = TextEncoder(data.lexicon, args)
        self.image = ImageNet(self.camera.width // 32, args)
        self.real_image = ImageNet(self.camera.width // 32, args)  # for pvn_bidomain.py's second domain
        self.overhead = ImageNet(2, args)  # for top-down pretraining
        self.grounding = Grounding(args)
        self.lingunet = LingUNet(args)
        self.heads = nn.ModuleDict(
            {"object": nn.Linear(args.channels, classes), "language": nn.Linear(args.text_size, classes)}
        )
        self.controller = Controller()

    @property
    def source(self) -> str:
        """What the map is best made from. With neither network trained, the true distributions stand in."""
        if self.image.trained:
            return "images"
        return "overhead" if self.overhead.trained else "targets"

    def stage_one(self) -> nn.Module:
        return nn.ModuleList([self.text, self.image, self.real_image, self.grounding, self.lingunet, self.heads])

    def eyes(self, style: str) -> ImageNet:
        return self.real_image if style == "real" and self.real_image.trained else self.image

    def remember(self, features: Tensor, poses: Tensor) -> Memory:
        """The memory at each of P planning steps. (B, T, C, H, W), (B, T, 3) -> (B, P, ...)"""
        memory = None
        history = []
        for frame, pose in zip(features.unbind(1), poses.unbind(1), strict=True):
            memory = accumulate(memory, frame, pose, self.camera, self.args.blend)
            history.append(memory)
        maps, coverages = zip(*history[:: self.args.plan_every], strict=True)
        return Memory(torch.stack(maps, 1), torch.stack(coverages, 1))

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
    last_point = forward[:, -1, :, None] * left[:, -1, None]
    visits = torch.stack([each_point, last_point], 1)

    observed = read_world(coverage, cell_centres(frame, args.map_cells, START_SIDE), outside="border")
    return visits * observed if args.unobserved else visits


def unseen(visits: Tensor) -> Tensor:
    """P(∅). (B, 2, n, n) -> (B, 2)"""
    return (1 - visits.sum((2, 3))).clamp(min=0)


def visitation_loss(log_visits: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy over the cells and ∅, summed over the path and goal visitation distributions."""
    outcomes = torch.cat([target.flatten(2), unseen(target)[..., None]], 2)  # (B, 2, n² + 1)
    return -(outcomes * log_visits).sum((1, 2)).mean()


def planning_losses(agent: PVN, batch: Tensors, memory: Memory, yaw_noise: float) -> tuple[Tensors, Tensors]:
    """The losses, and what the accuracies need, at each of the memory's (B, P) planning steps."""
    steps = memory.map.shape[1]
    memory = Memory(memory.map.flatten(0, 1), memory.coverage.flatten(0, 1))
    text = agent.text(batch["tokens"]).repeat_interleave(steps, 0)
    start = batch["start"].repeat_interleave(steps, 0)
    path = batch["path"].repeat_interleave(steps, 0)
    landmarks = batch["landmarks"].repeat_interleave(steps, 0)
    classes = batch["classes"].repeat_interleave(steps, 0)
    mentioned = batch["mentioned"].repeat_interleave(steps, 0)

    start[:, 2] += yaw_noise * torch.randn_like(start[:, 2])
    frame = arena_frame(start[:, 2])
    log_visits, grounding = agent.predict(text, memory, start)
    target = true_visits(path, memory.coverage, frame, agent.args)

    def at_landmarks(maps: Tensor) -> Tensor:
        """(B, C, 32, 32) -> (B, landmarks, C)"""
        return read_world(maps, landmarks[:, None])[:, :, 0].mT

    observed = at_landmarks(memory.coverage)[..., 0] > 0.5
    weight = observed / observed.sum().clamp(min=1)
    says_class = agent.heads["object"](at_landmarks(memory.map))
    naming = F.cross_entropy(says_class.mT, classes, reduction="none")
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


def perception_losses(agent: PVN, data: Data, flights: Sequence[Flight], style: str) -> tuple[Tensors, Tensors]:
    """Stage 1 on a batch of flights."""
    batch = data.batch(flights, style)
    features = agent.eyes(style)(batch["images"])
    memory = agent.remember(features, batch["poses"])
    yaw_noise = agent.args.yaw_noise if agent.training else 0.0
    losses, outputs = planning_losses(agent, batch, memory, yaw_noise)
    return losses, outputs | {"features": features}


def overhead_losses(agent: PVN, data: Data, flights: Sequence[Flight]) -> tuple[Tensors, Tensors]:
    """Top-down pretraining: a picture of the whole arena stands in for the map."""
    tasks = [flight.task for flight in flights]
    memory = agent.survey(data.overheads(tasks)[:, None])
    yaw_noise = 0.5 if agent.training else 0.0
    losses, outputs = planning_losses(agent, data.describe(tasks), memory, yaw_noise)
    auxiliary = {key: 0.1 * losses[key] for key in ("object", "grounding")}
    return {"visitation": losses["visitation"]} | auxiliary, outputs


# ---- Stage 2: from the two distributions to an action. It never sees text or images ----

CROP = 16


def local_view(visits: Tensor, coverage: Tensor, pose: Tensor) -> Tensor:
    """From the drone: the distributions near by, what is unobserved and the fence far and wide, and P(∅). -> (B, V)"""
    near = 30 * read_world(visits, cell_centres(pose, CROP, CROP * CELL))
    fence = F.pad(torch.zeros_like(coverage[..., 2:, 2:]), (1, 1, 1, 1), value=1)
    coarse = F.avg_pool2d(torch.cat([1 - coverage, fence], 1), 4)
    far = read_world(coarse, cell_centres(pose, CROP, 2 * SIDE))
    return torch.cat([near.flatten(1), far.flatten(1), unseen(visits)], 1)


def finite(values: Tensor, what: str) -> Tensor:
    require(values.isfinite().all(), f"{what} is not finite. Try lower learning rates, in a new run.")
    return values


class Trunk(nn.Module):
    """(B, V) -> (B, 32)"""

    def __init__(self) -> None:
        super().__init__()
        self.near = conv_block(2, 4, 2)
        self.far = conv_block(2, 4, 2)
        self.code = nn.Buffer(torch.randn(16))  # spreads each P(∅) over 16 inputs, or the maps would drown it
        size = 2 * CROP**2 + 2 * 16
        self.first = nn.Linear(size, 32)
        self.second = nn.Linear(size + 32, 32)

    def forward(self, view: Tensor) -> Tensor:
        near, far = view[:, :-2].unflatten(1, (2, 2, CROP, CROP)).unbind(1)
        unobserved = view[:, -2:, None]
        parts = self.near(near), self.far(far), (1 - 2 * unobserved) * self.code
        x = torch.cat([part.flatten(1) for part in parts], 1)
        hidden = F.leaky_relu(self.first(x))
        return F.leaky_relu(self.second(torch.cat([x, hidden], 1)))


class Controller(Trainable):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = Trunk()
        self.head = nn.Linear(32, 3)
        self.spread = nn.Linear(32, 2)
        nn.init.zeros_(self.spread.weight)
        nn.init.constant_(self.spread.bias, -1.25)  # σ = 0.25. Behaviour cloning leaves it there, for PPO

    def forward(self, view: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and standard deviation of speed and yaw rate, as fractions of their maxima, and the stop logit."""
        hidden = self.trunk(view)
        output = self.head(hidden)
        return output[:, :2], F.softplus(self.spread(hidden)), output[:, 2]

    def act(self, view: Tensor, threshold: float) -> Tensor:
        mean, _, stop = self(view)
        stops = stop.sigmoid() > threshold
        return torch.cat([finite(mean, "Stage 2's action"), stops[:, None]], 1)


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
        self.agent = agent
        self.data = data
        self.style = style
        self.source = source
        self.flights = [data.world.begin(task) for task in tasks]
        self.flying = list(self.flights)
        self.batch = data.describe(tasks)
        self.batch["text"] = agent.text(self.batch["tokens"])
        self.batch["index"] = torch.arange(len(tasks), device=data.device)
        self.memory = agent.survey(data.overheads(tasks)) if source == "overhead" else None

    @torch.no_grad()
    def look(self) -> Tensor:
        """Take in the current frames, predict `visits` on the world map, and return the controller's view."""
        agent = self.agent
        batch = self.batch
        pose = self.data.tensor([flight.poses[-1] for flight in self.flying])
        frame = arena_frame(batch["start"][:, 2])
        if self.source == "images":
            shots = [(flight.task, flight.poses[-1]) for flight in self.flying]
            features = agent.eyes(self.style)(self.data.images(shots, self.style))
            self.memory = accumulate(self.memory, features, pose, agent.camera, agent.args.blend)
        elif self.source == "targets":
            blank = pose.new_zeros(len(pose), 1, 1, 1)  # the true distributions need the coverage alone
            self.memory = accumulate(self.memory, blank, pose, agent.camera, agent.args.blend)
        assert self.memory is not None

        if self.source == "targets":
            visits = true_visits(batch["path"], self.memory.coverage, frame, agent.args)
        else:
            log_visits, _ = agent.predict(batch["text"], self.memory, batch["start"])
            visits = as_map(log_visits)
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
        if self.memory is not None:
            self.memory = Memory(self.memory.map[going], self.memory.coverage[going])


# ---- The loop ----


def schedule(args: Args) -> list[tuple[Stage, range]]:
    """Each stage, and its steps."""
    stages = []
    first = 0
    for position, stage in enumerate(args.stages, 1):
        end = first + getattr(args, f"{stage}_updates")
        if position == len(args.stages):  # a larger budget lengthens the last stage
            end = max(end, args.total_timesteps)
        stages.append((stage, range(first, end)))
        first = end
    return stages


def learning_rate(step: int, steps: range, args: Args) -> float:
    """At one of a stage's steps."""
    if not args.anneal_lr:
        return args.lr
    rising = (step + 1 - steps.start) / 50
    falling = (steps.stop - step) / (0.4 * len(steps))
    return args.lr * min(1, rising, falling)


def stage_losses(
    agent: PVN, data: Data, flights: Sequence[Flight], stage: Stage, style: str
) -> tuple[Tensors, Tensors]:
    if stage == "visitation":
        return perception_losses(agent, data, flights, style)
    if stage == "overhead":
        return overhead_losses(agent, data, flights)
    view, label = demonstrated_steps(agent, data, flights)
    return {"control": control_loss(agent.controller, view, label)}, {}


def total(losses: Tensors) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def descend(optimizer: torch.optim.Optimizer, losses: Tensors, most_norm: float = 5) -> Tensors:
    """One gradient step on the sum of the losses. Returns them under their tags."""
    optimizer.zero_grad()
    total(losses).backward()
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], most_norm)
    optimizer.step()
    return {f"losses/{name}": value.detach() for name, value in (losses | {"grad_norm": norm}).items()}


def learn(agent: PVN, data: Data, run: common.Run, args: Args) -> None:
    if args.video or args.render:
        problem = "With no stage 2 there is no flight to show. Add control to --stages, or drop --video and --render."
        require("control" in args.stages or agent.controller.trained, problem)
    for name in args.freeze:
        agent.get_submodule(name).requires_grad_(False)
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, weight_decay=1e-7, fused=True)
    best = Best(run)
    run.start(data.env, agent, None, data.sources, optimizer=optimizer, best=best)

    style = data.world.style
    while run.step < run.budget:
        stage, steps = next((stage, steps) for stage, steps in schedule(args) if run.step in steps)
        optimizer.param_groups[0]["lr"] = learning_rate(run.step, steps, args)

        flights = data.demonstrations(args.batch_size, style)
        losses, _ = stage_losses(agent, data, flights, stage, style)
        metrics = descend(optimizer, losses)
        mark_trained(agent, stage, style, args)
        run.step += 1

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics)
        if run.due("epoch", args.eval_every) or run.step == run.budget:
            scores = assess(agent, data, data.held_out("dev", args.dev_episodes), stage, style)
            best.log(scores)
            if stage == args.stages[-1]:  # the stages' losses do not compare
                best.consider(-scores["loss"])
        run.checkpoint()


def mark_trained(agent: PVN, stage: Stage, style: str, args: Args) -> None:
    if stage == "control":
        agent.controller.trained.fill_(True)
    elif stage == "visitation":
        agent.eyes(style).trained.fill_(True)
    else:
        agent.overhead.trained.fill_(True)
        if not SHARED.issubset(args.freeze):  # they are leaving first-person features behind
            agent.image.trained.fill_(False)


# ---- Scores ----


@torch.no_grad()
def assess(agent: PVN, data: Data, tasks: Sequence[Task], stage: Stage, style: str) -> dict[str, float]:
    """The stage's loss on the oracle's flights, and how well stage 1 places the goal.

    Later steps give the oracle's route away, so `goal_accuracy` is that of the first, over the goals observed then.
    """
    columns: dict[str, list[Tensor]] = {}
    agent.eval()
    with common.own_random_state(0):
        for group in in_groups(tasks, agent.args.batch_size):
            flights = [data.world.demonstrate(task, style) for task in group]
            losses, outputs = stage_losses(agent, data, flights, stage, style)
            rows = {"loss": total(losses)}
            if stage != "control":
                rows |= goal_checks(outputs, len(group))
            for name, values in rows.items():
                columns.setdefault(name, []).append(values.flatten().float())
    agent.train()
    joined = {name: torch.cat(column) for name, column in columns.items()}
    return {name: values.mean().item() for name, values in joined.items() if len(values)}


def goal_checks(outputs: Tensors, episodes: int) -> Tensors:
    visits = as_map(outputs["log_visits"])
    goal = outputs["goal"]
    points = cell_centres(outputs["frame"], visits.shape[2], START_SIDE).flatten(1, 2)
    likeliest = visits[:, 1].flatten(1).argmax(1)
    right = (points[torch.arange(len(goal)), likeliest] - goal).norm(dim=1) < NEAR
    observed = read_world(outputs["coverage"], goal[:, None, None], outside="border").flatten() > 0.5
    first = slice(None, None, len(goal) // episodes)  # each episode's first planning step
    return {
        "goal_accuracy": right[first][observed[first]],
        "goal_accuracy_all_steps": right,
        "unobserved_accuracy": (unseen(visits)[:, 1] > 0.5) != observed,
    }


def scored_style(agent: PVN, data: Data) -> str:
    """The second domain once the agent has one, unless --env-kwargs names a style."""
    named = "style" in json.loads(agent.args.env_kwargs)
    return "real" if agent.real_image.trained and not named else data.world.style


def final_tasks(data: Data) -> list[Task]:
    return data.held_out(data.world.split, data.args.eval_episodes)


def evaluate(agent: PVN, data: Data) -> dict[str, float]:
    """On unseen layouts, in the second domain if the agent has one. It scores as much as has been trained."""
    tasks = final_tasks(data)
    style = scored_style(agent, data)
    scores: dict[str, float] = {}
    if agent.controller.trained:
        scores |= flight_scores(data, agent.fly(data, tasks, style))
        if agent.real_image.trained:
            scores["sim_success_rate"] = summarise(agent.fly(data, tasks, "sim"))["success_rate"]
    else:
        common.say("Stage 2 has not been trained, so nothing is flown.")

    if agent.source == "images":
        scores |= assess(agent, data, tasks, "visitation", style)
    elif agent.source == "overhead":
        scores |= assess(agent, data, tasks, "overhead", style)
    else:
        common.say("Stage 1 has not been trained, so the controller is given the true distributions.")
        scores["true_distributions"] = 1
    return scores | baselines(data, tasks)


# ---- Checkpoints: choosing the best one, and starting from another run's ----


class Best:
    """Logs scores on the dev split, and keeps best.pt by them, so that the test split chooses nothing."""

    def __init__(self, run: common.Run) -> None:
        self.run = run
        self.merit = -math.inf

    def log(self, scores: dict[str, float]) -> None:
        self.run.log({f"dev/{name}": value for name, value in scores.items()})
        listing = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
        common.say(f"Step {self.run.step}: dev {listing}")

    def consider(self, merit: float) -> None:
        if merit > self.merit:
            self.merit = merit
            self.run.keep("best.pt")

    def consider_flying(self, agent: PVN, data: Data) -> None:
        tasks = data.held_out("dev", agent.args.dev_episodes)
        scores = summarise(agent.fly(data, tasks, scored_style(agent, data)))
        self.log(scores)
        self.consider(scores["success_rate"])

    def state_dict(self) -> dict[str, float]:
        return {"merit": self.merit}

    def load_state_dict(self, saved: dict[str, float]) -> None:
        self.merit = saved["merit"]


class Before(nn.Module):
    """A later phase's scores at its starting point. As a network, they are in every checkpoint. It stays on the CPU."""

    NAMES = ("success_rate", "success_goal_hidden", "emd")
    UNKNOWN = -1

    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Buffer(torch.full((len(self.NAMES),), self.UNKNOWN, dtype=torch.float64))

    def measure(self, agent: PVN, data: Data, run: common.Run) -> None:
        """After `run.start`. A resumed run has them already."""
        if run.step > 0:
            self.forget_unless_comparable(agent.args, run.dir / "last.pt")
            return
        scores = flight_scores(data, agent.fly(data, final_tasks(data), scored_style(agent, data)))
        self.values.copy_(torch.tensor([scores.get(name, self.UNKNOWN) for name in self.NAMES], dtype=torch.float64))

    def forget_unless_comparable(self, args: SharedArgs, checkpoint: Path) -> None:
        """Scores are not set beside those of other episodes."""
        stored = read_pvn(checkpoint)["args"]
        deciding = ("env", "env_kwargs", "dataset", "variety", "ablate", "eval_episodes", "stop_threshold")
        if any(stored[name] != vars(args)[name] for name in deciding):
            self.values.fill_(self.UNKNOWN)

    def scores(self, args: SharedArgs) -> dict[str, float]:
        if args.evaluate:
            self.forget_unless_comparable(args, args.evaluate)
        values = zip(self.NAMES, self.values.tolist(), strict=True)
        return {f"{name}_before": value for name, value in values if value != self.UNKNOWN}


SIZES = ("word_size", "text_size", "channels", "image_layers", "map_cells", "levels", "level_convs", "units")
FITTED_TO = (*SIZES, "unobserved", "blend", "blur")  # with other values, the weights do not mean what they did


def read_pvn(path: Path) -> dict[str, Any]:
    """A checkpoint of any phase."""
    saved = common.read_checkpoint(path)
    problem = f"{path} is not a checkpoint of PVN. Name a last.pt that a pvn_ script wrote."
    require(saved["script"].startswith("pvn_"), problem)
    return saved


def starting_point(args: SharedArgs) -> Path | None:
    """The checkpoint whose weights a command begins with."""
    path = args.evaluate or args.init
    return Path(path).expanduser() if path else None


def as_typed(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return common.flags.flag(name if value else f"no_{name}")
    return f"{common.flags.flag(name)} {value}"


def check_sizes(args: SharedArgs, stored: dict[str, Any], path: Path) -> None:
    fixed = SIZES if args.evaluate else FITTED_TO
    needed = [as_typed(name, stored[name]) for name in fixed if stored[name] != vars(args)[name]]
    width = json.loads(stored["env_kwargs"]).get("width", 64)
    if width != json.loads(args.env_kwargs).get("width", 64):
        needed.append(f"""--env-kwargs '{{"width": {width}}}'""")
    require(not needed, f"{path} has other sizes: {' '.join(needed)}. Give the same flags.")


def new_agent(data: Data, args: SharedArgs) -> PVN:
    smallest, remainder = divmod(args.map_cells, 2**args.levels)
    problem = "--levels must be at least 2, and --map-cells must halve that many times to 2 or more."
    require(args.levels >= 2 and smallest >= 2 and not remainder, problem)
    trained_on_cpu = torch.device(data.device).type == "cpu" and not args.evaluate
    common.require_room(lambda: PVN(data, args), trained_on_cpu)

    agent = PVN(data, args).to(data.device)
    if args.compile:
        agent.lingunet.compile()
    return agent


def build(args: SharedArgs, device: torch.device | str = "cpu", modules: Sequence[str] = ()) -> tuple[PVN, Data]:
    """With the weights of --evaluate or --init, if there is one: those of the named modules, or else all."""
    path = starting_point(args)
    if path is None:
        require(not modules, "--modules needs --init, the checkpoint to take them from.")
        data = Data(args, device)
        return new_agent(data, args), data

    saved = read_pvn(path)
    if not modules:
        check_sizes(args, saved["args"], path)
    lexicon = None
    if not modules or "text" in modules:
        lexicon = Lexicon(*json.loads(bytes(saved["networks"]["text"]["lexicon"].tolist())))

    data = Data(args, device, lexicon)
    problem = f"{path} was trained on other landmarks. Give the --dataset of its run."
    require(data.lexicon.classes == data.world.classes, problem)
    data.sources += [path, Path(__file__)]  # a later phase's default directory follows this file too

    agent = new_agent(data, args)
    if modules:
        load_modules(agent, modules, path)
    else:
        common.load_weights(agent, path)
    return agent, data


def load_modules(agent: PVN, modules: Sequence[str], path: Path) -> None:
    common.load_weights(nn.ModuleDict({name: agent.get_submodule(name) for name in modules}), path)
    if not SHARED.issubset(modules):  # features alone, with nothing trained to read them
        for network in (agent.image, agent.real_image, agent.overhead):
            network.trained.fill_(False)


def take_over(args: SharedArgs, **networks: nn.Module) -> None:
    """A later phase's own networks go on from --init's, if it has them."""
    path = starting_point(args)
    saved = read_pvn(path)["networks"] if path else {}
    for name in networks.keys() & saved.keys():
        networks[name].load_state_dict(saved[name])


def with_start(args: LaterArgs) -> LaterArgs:
    """For a new run of a later phase with no --init: this script's default run, with the user's shared flags."""
    args = common.resolve(args)
    check_outputs(args)
    if starting_point(args):
        return args

    first = common.resolve(Args(**shared_flags(args)))
    data = Data(first)
    folder = common.run_dir.default_dir(first, [*data.env.modules, *data.sources])
    common.say(f"There is no --init, so this starts from pvn_supervised.py's run in {folder}, finishing it if need be.")
    with redirect_stdout(sys.stderr):
        train(first)
    return replace(args, init=str(folder / "last.pt"))


def shared_flags(args: SharedArgs) -> dict[str, Any]:
    """Those of the task, the model and the machine that differ from a later phase's defaults."""
    own = common.flags.PER_COMMAND | common.flags.ADJUSTABLE | {"resolved", "dev_episodes", "stop_threshold"}
    shared = {field.name for field in fields(SharedArgs)} - own
    shared |= {"device", "threads"}
    return {name: vars(args)[name] for name in shared if vars(args)[name] != getattr(type(args), name)}


# ---- Opening and closing a run ----


def check_outputs(args: SharedArgs) -> None:
    require(not args.export, "PVN has no --export: it is no function of one observation. last.pt holds its weights.")
    if args.instruction:
        require(args.evaluate, "--instruction needs a trained model. Add --evaluate RUN/last.pt.")
        require(len(args.instruction) <= 2000, "--instruction is over 2,000 characters. Give a sentence or two.")


def check_stages(args: Args) -> None:
    require(0 < len(args.stages) == len(set(args.stages)), "--stages must name one or more, each once.")
    trains = {"control": {"controller"}, "overhead": SHARED | {"overhead"}, "visitation": SHARED | {"image"}}
    for stage in args.stages:
        require(trains[stage] - set(args.freeze), f"--freeze leaves {stage} nothing to train. Drop it from --stages.")


def own_task(agent: PVN, data: Data) -> Task:
    """The user's sentence, in the first unseen layout that shows the most of what the model takes it to mention."""
    text = agent.args.instruction
    problem = f"{agent.args.evaluate} has no trained stage 1, so it cannot read. Name a later one."
    require(agent.source != "targets", problem)
    if unknown := [word for word in dict.fromkeys(words_in(text)) if word not in data.ids]:
        common.say(f"Words that the model does not know: {', '.join(unknown)}")

    logits = agent.heads["language"](agent.text(data.tokens([text])))[0].tolist()
    mentioned = {landmark_class for landmark_class, logit in enumerate(logits) if logit > 0}
    return replace(task_showing(mentioned, final_tasks(data), agent.camera), instruction=text)


def flights_to_show(agent: PVN, data: Data) -> list[Flight]:
    args = agent.args
    if not (args.video or args.render):
        return []
    require(agent.controller.trained, "Stage 2 has not been trained, so there is no flight to show.")
    if args.instruction:
        tasks = [own_task(agent, data)]
    elif args.render:
        tasks = final_tasks(data)
    else:
        tasks = final_tasks(data)[-1:]
    return agent.fly(data, tasks, scored_style(agent, data))


def conclude(agent: PVN, data: Data, run: common.Run, also: dict[str, float], plot: str) -> dict[str, float]:
    """Score, show and report. The user's own sentence has no known goal, so its result is where the drone stopped."""
    args = agent.args
    flights = flights_to_show(agent, data)
    if args.instruction:
        x, y, _ = flights[0].poses[-1]
        run.finish({"stop_x": x, "stop_y": y})
    elif not run.result:
        run.finish(evaluate(agent, data) | also)

    data.world.style = scored_style(agent, data)
    if args.video:
        record(data.world, flights[-1], run.file("video.mp4").parent)
    if args.render:
        show_live(data.world, flights)
    return run.report(plot)


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, **PRESETS)
    check_outputs(args)
    check_stages(args)
    _, last_steps = schedule(args)[-1]
    with common.Run(args, args.total_timesteps or last_steps.stop, files=["best.pt"], keep_best=False) as run:
        if args.evaluate:
            agent, data = build(args, run.device)
            run.load(agent, args.evaluate)
        else:
            agent, data = build(args, run.device, args.modules)
            learn(agent, data, run, args)
        return conclude(agent, data, run, {}, plot="dev/loss")


if __name__ == "__main__":
    train(common.parse_args(Args, None, **PRESETS))
