"""DAgger: fit a policy to an expert's labels on the states that the policy itself reaches.

    python dagger.py                                         # 100 robots learn to flock, in under a minute
    python dagger.py --env Pendulum-v1 --expert my_module:my_controller
    python dagger.py --env Pendulum-v1 --expert folio_envs.experts:pendulum --pixels --stack-frames 2

Papers: Ross, Gordon and Bagnell, A Reduction of Imitation Learning and Structured Prediction to No-Regret Online
Learning, AISTATS 2011, https://arxiv.org/abs/1011.0686; and for graphs, Tolstaya et al., Learning Decentralized
Controllers for Robot Swarms with Graph Neural Networks, CoRL 2019, https://arxiv.org/abs/1903.10527.
Departures from them (docs/dagger.md has the reasons):
- A round is a fixed number of steps, and continues from the last round's weights.
- Actions are clipped to their bounds when acting, and flat observations are standardised.
- A short schedule. `--preset paper` has the swarm paper's.

The file reads: aggregation, policy, update, loop. Normalisation and the data set follow.
Shapes: B time steps, N robots, K taps, F features of a robot, A action. A flat observation has no N.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Graph, GraphInstance
from torch import Tensor, nn

import common
from common import Count, Fraction, Positive, Size, SizeOr0, Whole, make_env, require
from folio_envs.experts import Expert

Tensors = dict[str, Tensor]
Images = Sequence[tuple[str, Box]]  # an observation's, by name


@dataclass
class Args(common.RunArgs):
    """DAgger. Rerun a command to resume its run."""

    env: str = "folio_envs:Flocking-v0"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"n_agents": 50}'
    total_timesteps: Count = 6000  # training budget, in environment steps; the expert labels each one
    preset: Literal["paper"] | None = None  # the swarm paper's schedule; flags override it, --env-kwargs whole
    eval_every: Whole = 3000  # steps between evaluations; 0 is only at the end, with at most --num-envs open
    expert: str = ""  # module:function, or an exported FILE.pt2; by default the label is info["expert_action"]

    # Data collection
    round_steps: Count = 200  # environment steps per DAgger round
    expert_decay: Fraction = 0.9  # per-round decay of the probability that the expert acts; 1 is behaviour cloning
    min_expert_share: Fraction = 0.5  # lower bound on that probability
    buffer_size: Count = 100_000  # capacity of the aggregated data set, in time steps

    # Supervised learning
    updates: Count = 100  # gradient steps per round
    batch_size: Whole = 0  # B, time steps per minibatch; 0 is 20 for a graph, 64 with images, and 256 otherwise
    lr: Positive = 1e-3  # learning rate of the policy

    # The policy
    taps: Size = 3  # K, filter taps of the GNN: a robot hears from up to K - 1 hops away
    layers: SizeOr0 = 2  # hidden layers of the MLP
    units: SizeOr0 = 0  # width of each hidden layer; 0 is 32 for a graph, and 128 otherwise

    # Images
    pixels: bool = False  # the policy sees rendered frames, while the expert still sees the observation
    stack_frames: Count = 1  # frame stacking: the policy sees this many of the latest observations
    image_size: Size = 48  # longer image sides are shrunk to this
    cnn_depth: Size = 16  # channels of the first convolution; each later one doubles them

    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(pixels=self.pixels, stack_frames=self.stack_frames)


PAPER: dict[str, Any] = {
    "env_kwargs": '{"max_episode_steps": 1000}', "total_timesteps": 400_000, "round_steps": 1000,
    "expert_decay": 0.993, "buffer_size": 10_000, "updates": 200, "lr": 5e-5, "eval_every": 40_000,
}  # fmt: skip


# ---- Delayed aggregation: what a robot knows of the others ----


def shift(graph: GraphInstance, values: Tensor) -> Tensor:
    """(S Y)_i = Σ_j S_ij Y_j: one round of message passing, in time linear in the links. (N, any) -> (N, any)"""
    if graph.edge_links is None:
        return torch.zeros_like(values)
    receivers, senders = torch.from_numpy(np.array(graph.edge_links.T, dtype=np.int64))
    messages = torch.from_numpy(np.array(graph.edges, dtype=np.float32)) * values.index_select(0, senders)
    return torch.zeros_like(values).index_add(0, receivers, messages)


def aggregate(taps: Tensor, graph: GraphInstance) -> Tensor:
    """Y⁰_t = X_t and Yᵏ_t = S_t Yᵏ⁻¹_{t-1}: information from k hops away is k steps old. (N, K, F) -> (N, K, F)"""
    features = torch.from_numpy(np.array(graph.nodes, dtype=np.float32))
    heard = shift(graph, taps[:, :-1].flatten(1))
    return torch.cat([features, heard], 1).view_as(taps)


# ---- The policy ----


IMAGE_FEATURES = 64


def mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    sizes = [inputs] + [units] * layers
    hidden = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))


class ImageEncoder(nn.Module):
    """A CNN whose convolutions halve the image's sides to 6 or less. Stacked frames are channels."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        frames, channels, height, width = common.as_frames(torch.empty(space.shape)).shape
        self.shape = (frames * channels, min(height, args.image_size), min(width, args.image_size))
        self.moments = Moments(())

        halvings = max(1, math.ceil(math.log2(max(self.shape[1:]) / 6)))
        depths = [self.shape[0]] + [args.cnn_depth * 2**i for i in range(halvings)]
        layers = [module for a, b in pairwise(depths) for module in (nn.Conv2d(a, b, 3, 2, 1), nn.ReLU())]
        size = depths[-1] * math.prod(math.ceil(side / 2**halvings) for side in self.shape[1:])
        self.net = nn.Sequential(*layers, nn.Flatten(-3), nn.Linear(size, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES))

    def prepare(self, image: Tensor) -> Tensor:
        """As the data set stores it: (channels, height, width), shrunk, and still uint8 if it was."""
        small = F.adaptive_avg_pool2d(common.as_frames(image).float(), self.shape[1:]).flatten(0, 1)
        return small.round().to(image.dtype) if image.dtype == torch.uint8 else small

    def forward(self, images: Tensor) -> Tensor:
        return self.net(self.moments.standardise(images))


class Policy(nn.Module):
    """One MLP, on a vector and the images' features, or on each robot's own taps: aggregation has no weights."""

    def __init__(
        self,
        input_size: int,
        actions: common.BoxActions | common.DiscreteActions,
        on_graph: bool,
        args: Args,
        images: Images = (),
    ) -> None:
        super().__init__()
        self.actions, self.image_names = actions, [name for name, _ in images]
        self.moments = None if on_graph else Moments((input_size,))  # a robot's features are too heavy-tailed for it
        self.encoders: Any = nn.ModuleList(ImageEncoder(space, args) for _, space in images)
        features = input_size + IMAGE_FEATURES * len(images)
        self.net = mlp(features, args.units or (32 if on_graph else 128), args.layers, actions.size)

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """One observation as the data set stores it: each image under its name, and the rest as `inputs`."""
        entries = common.by_name(obs)
        images = zip(self.image_names, self.encoders, strict=True)
        row = {name: encoder.prepare(entries.pop(name)) for name, encoder in images}
        return row | {"inputs": common.flat(entries) if entries else torch.zeros(0)}

    def predict(self, inputs: Tensor, rows: Tensors | None = None) -> Tensor:
        """Unclipped actions, where the bounds are ±1, or logits. `rows` has the images. (..., inputs) -> (..., A)"""
        if self.moments is not None:
            inputs = self.moments.standardise(inputs).clamp(-10, 10)
        if rows and self.image_names:
            images = zip(self.image_names, self.encoders, strict=True)
            inputs = torch.cat([inputs, *(encoder(rows[name]) for name, encoder in images)], -1)
        return self.net(inputs)

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        """What --export writes: an observation, or one robot's taps, to an action in the environment's units."""
        row = self.prepare(obs)
        return self.actions.to_env(self.predict(row["inputs"], row)), state


# ---- One update ----


def imitation_loss(policy: Policy, batch: Tensors) -> Tensor:
    """The squared error, or for discrete actions the cross-entropy, averaged over steps, robots and dimensions."""
    error = F.mse_loss if isinstance(policy.actions, common.BoxActions) else F.cross_entropy
    return error(policy.predict(batch["inputs"], batch), batch["label"])


def expert_share(step: int, args: Args) -> float:
    """The probability that the expert acts (DAgger's β): q = max(decay^n, floor) in round n = 1, 2, ..."""
    return max(args.expert_decay ** (1 + step // args.round_steps), args.min_expert_share)


class DAgger(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.on_graph = isinstance(observation_space, Graph)
        self.input_shape, self.space, images = (
            input_shape(observation_space, action_space, args),
            observation_space,
            images_in(observation_space),
        )
        self.batch_size = args.batch_size or (20 if self.on_graph else 64 if images else 256)

        self.policy = Policy(
            self.input_shape[-1],
            common.make_actions(one_node(action_space) if self.on_graph else action_space),
            self.on_graph,
            args,
            images,
        ).to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.lr, fused=True)
        self.imitation_loss = torch.compile(imitation_loss, disable=not args.compile)

    def update(self, batch: Tensors) -> Tensors:
        loss = self.imitation_loss(self.policy, batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"losses/imitation": loss.detach()}


# ---- The loop ----


def learn(agent: DAgger, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs, replay = common.Envs(env, args), make_replay(agent, args)
    experts = [Expert(args.expert, each, trial=each is env) for each in envs]
    seen = common.Memory({name: x.expand(len(envs), *x.shape) for name, x in blank_row(agent).items()})
    run.initialise(agent, args.init, Moments)
    run.start(envs, agent, replay, experts[0].files, expert=experts, player=seen, optimizer=agent.optimizer)
    if not run.result and envs.reset():
        seen |= observe(agent, envs, seen["inputs"])

    while run.step < args.total_timesteps:
        # The expert labels every state, whoever acts in it. One coin decides for a whole swarm.
        labels = torch.stack([expert.label() for expert in experts])
        for row in common.each_row(seen | {"label": agent.policy.actions.from_env(labels)}):
            replay.add(row)
        expert_acts = torch.rand(len(envs)) < expert_share(run.step, args)
        actions = decide(agent, seen).to(labels)
        actions[expert_acts] = labels[expert_acts]
        envs.step(actions)

        previous, run.step = run.step, envs.total_steps
        run.log_episodes(envs)
        rounds = run.step // args.round_steps - previous // args.round_steps
        too_few = bool(args.init) and run.step < args.round_steps  # to improve on a trained policy
        if run.step >= args.total_timesteps and not too_few:
            rounds = max(rounds, 1)  # a last, short round is fitted too
        for _ in range(rounds):
            fit(agent, replay, run)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))

        envs.reset()
        seen |= observe(agent, envs, seen["inputs"])
        run.checkpoint()


def fit(agent: DAgger, replay: Replay, run: common.Run) -> None:
    """A round's gradient steps, on the aggregated data set."""
    policy, rows = agent.policy, min(replay.count, replay.capacity)
    if policy.moments is not None and agent.input_shape[-1]:
        policy.moments.fit(replay.columns["inputs"][:rows])
    for name, encoder in zip(policy.image_names, policy.encoders, strict=True):
        encoder.moments.fit(replay.columns[name][: rows : 1 + rows // 256].flatten().float())  # a sample will do

    for _ in range(agent.args.updates):
        metrics = agent.update(replay.sample(agent.batch_size, agent.device))
        common.require_finite(metrics, run.step)
    if run.due("losses", agent.args.log_every):
        run.log(metrics | {"charts/expert_share": expert_share(run.step - 1, agent.args)})


def hear(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensor:
    """Each swarm's taps after its latest graph. A reset zeroes them. (environments, N, K F), before and after"""
    heard = []
    for env, taps in zip(envs, inputs.unflatten(-1, (agent.args.taps, -1)), strict=True):
        require(len(env.obs.nodes) == len(taps), "The graph must have one node for each row of the action.")
        heard.append(aggregate(torch.zeros_like(taps) if env.first else taps, env.obs))
    return torch.stack(heard).flatten(-2)


def observe(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensors:
    """What the policy sees now: `inputs`, which are taps or a vector, and any images."""
    return {"inputs": hear(agent, envs, inputs)} if agent.on_graph else torch.vmap(agent.policy.prepare)(envs.obs())


@torch.no_grad()
def decide(agent: DAgger, seen: Tensors) -> Tensor:
    rows = {name: value.to(agent.device) for name, value in seen.items()}
    return agent.policy.actions.to_env(agent.policy.predict(rows["inputs"], rows))


def make_player(agent: DAgger) -> common.Player:
    def act(envs: common.Batch, inputs: Tensor) -> tuple[Tensor, Tensor]:
        seen = observe(agent, envs, inputs)
        return decide(agent, seen), seen["inputs"]

    return common.Player(act, torch.zeros(agent.input_shape))


# ---- Observations and actions: between the environment's units and the network's ----


class Moments(nn.Module):
    """The mean and standard deviation of the data set, refitted each round."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.full(shape, 1e30))  # until it is fitted, everything maps to 0, whatever the units

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.std <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = bool(self.std.max() < 1e30) and not constant.all()
        if self.inherited:
            own_size = self.mean.abs() + (self.mean == 0)
            self.std.copy_(torch.where(constant, own_size, self.std))

    def fit(self, rows: Tensor) -> None:
        if self.inherited:
            return
        std, mean = torch.std_mean(rows, 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.maximum(1e-6 * mean.abs()).clamp(min=1e-12))  # never magnify rounding errors

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def images_in(observation_space: gym.Space) -> Images:
    entries = common.by_name(observation_space).items()
    return [(name, entry) for name, entry in entries if isinstance(entry, Box) and common.is_image(entry)]


def one_node(space: gym.Space) -> Box:
    """All nodes share one policy."""
    box = common.action_box(space)
    return Box(box.low[0], box.high[0], dtype=box.dtype.type)


def input_shape(observation_space: gym.Space, action_space: gym.Space, args: Args) -> tuple[int, ...]:
    if isinstance(observation_space, Graph):
        robots, features = common.graph_sizes(observation_space, action_space)
        return robots, args.taps * features
    entries = common.by_name(observation_space)
    return (
        sum(common.vector_size(entries[name]) for name in entries.keys() - dict(images_in(observation_space)).keys()),
    )


# ---- The data set ----


class Replay:
    """The aggregated data set: a circular buffer of the policy's inputs and the expert's labels. It holds no graphs."""

    def __init__(self, capacity: int, example: Tensors) -> None:
        row_bytes = sum(value.nbytes for value in example.values())
        common.require_memory(capacity * row_bytes, f"A replay of {capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: torch.empty(capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}
        self.capacity, self.count = capacity, 0

    def add(self, row: Tensors) -> None:
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        self.count += 1

    def sample(self, rows: int, device: torch.device | str = "cpu") -> Tensors:
        index = torch.randint(min(self.count, self.capacity), (rows,))
        return {name: column[index].to(device) for name, column in self.columns.items()}


def blank_row(agent: DAgger) -> Tensors:
    if agent.on_graph:
        return {"inputs": torch.zeros(agent.input_shape)}
    return agent.policy.prepare(common.as_tensors(common.blank_obs(agent.space), agent.space))


def make_replay(agent: DAgger, args: Args) -> Replay:
    label = torch.zeros(*agent.input_shape[:-1], agent.policy.actions.size)
    return Replay(min(args.buffer_size, args.total_timesteps + args.num_envs - 1), blank_row(agent) | {"label": label})


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, paper=PAPER)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with make_env(args) as env:
            agent = run.build(DAgger, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            run.finish(common.evaluate(make_player(agent), args))
        taps = Box(-np.inf, np.inf, (args.taps, agent.input_shape[-1] // args.taps))  # one robot's
        source = taps if agent.on_graph else env
        return common.conclude(run, source, make_player(agent), agent.policy, agent.policy.actions.facts)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
