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

The file reads: policy, update, loop, data set. The encoder for images and the graph network for swarms follow.
Shapes: B time steps, A action; in a swarm, N robots, K taps, F features of a robot.
"""

from __future__ import annotations

import math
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
from common import Count, Fraction, FromTask, LayersOr0, Positive, Size, SizeOr0, Whole, require
from folio_envs.experts import EXPERT_FLAGS, Expert

Tensors = dict[str, Tensor]
FLAGS = f"--expert corrections, {EXPERT_FLAGS}"  # for the message that there is no expert


@dataclass
class Args(common.RunArgs):
    """DAgger. Rerun a command to resume its run."""

    env: str = "folio_envs:Flocking-v0"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"n_agents": 50}'
    total_timesteps: FromTask[Count] = 6000  # training budget, in environment steps; the expert labels each one
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    preset: Literal["paper"] | None = None  # the swarm paper's schedule; flags override it, --env-kwargs whole
    eval_every: FromTask[Whole] = 3000  # steps between evaluations during training, which choose best.pt; 0 is none
    expert: str = ""  # module:function, FILE.pt2, or `corrections` (HG-DAgger); by default info["expert_action"]

    # Data collection
    round_steps: Count = 200  # environment steps per DAgger round
    expert_decay: Fraction = 0.9  # per-round decay of the probability that the expert acts; 1 is behaviour cloning
    min_expert_share: Fraction = 0.0  # lower bound on that probability
    buffer_size: Count = 100_000  # capacity of the aggregated data set, in time steps

    # Supervised learning
    updates: Count = 100  # gradient steps per round
    batch_size: Whole = 0  # B, time steps per minibatch; 0 is 20 for a graph, 64 with images, and 256 otherwise
    lr: Positive = 1e-3  # learning rate of the policy

    # The policy
    layers: LayersOr0 = 2  # hidden layers of the MLP
    units: SizeOr0 = 0  # width of each hidden layer; 0 is 32 for a graph, and 128 otherwise

    # Images
    pixels: bool = False  # the policy sees rendered frames, while the expert still sees the observation
    stack_frames: Count = 1  # frame stacking: the policy sees this many of the latest observations; 2 with --pixels
    image_size: Size = 48  # longer image sides are shrunk to this
    scale_by_bounds: bool = True  # an image's scale is that of its declared bounds; without this, uint8's is 0 to 255
    cnn_depth: Size = 16  # channels of the first convolution; each later one doubles them

    # Swarms
    taps: Size = 3  # K, filter taps of the GNN: a robot hears from up to K - 1 hops away

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(pixels=self.pixels, stack_frames=self.stack_frames)

    def fitted_defaults(self) -> dict[str, Any]:
        own = {"stack_frames": 2} if self.pixels else {}  # one frame shows no velocity
        return own | common.protocol_defaults(self) | common.as_trained(self.init, "scale_by_bounds", "stack_frames")


PAPER: dict[str, Any] = {
    "env_kwargs": '{"max_episode_steps": 1000, "max_acceleration": 100}',
    "total_timesteps": 400_000,
    "round_steps": 1000,
    "expert_decay": 0.993,
    "min_expert_share": 0.5,
    "buffer_size": 10_000,
    "updates": 200,
    "lr": 5e-5,
    "eval_every": 40_000,
}


def task_defaults(env: common.Recorder, args: Args) -> dict[str, Any]:
    """The budget grows with an episode's length, and with the numbers that the policy must make sense of."""
    size = min(common.count_numbers(env.observation_space), 75)
    budget = min(max((env.time_limit or 1000) * size, 6000), 50_000)
    return {"total_timesteps": budget, "eval_every": budget // 2}


# ---- The policy ----


def mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    net = nn.Sequential()
    for _ in range(layers):
        net.extend([nn.Linear(inputs, units), nn.Tanh()])
        inputs = units
    return net.append(nn.Linear(inputs, outputs))


class Policy(nn.Module):
    """An MLP on the standardised observation. Each image in it first goes through an encoder."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        entries = common.by_name(observation_space)
        self.space = observation_space
        self.image_names = [name for name, entry in entries.items() if is_image(entry)]
        vector_size = sum(common.vector_size(entry) for entry in entries.values() if not is_image(entry))
        image_features = IMAGE_FEATURES * len(self.image_names)

        self.actions = common.make_actions(action_space)
        self.moments = Moments((vector_size,))
        self.encoders: Any = nn.ModuleList(ImageEncoder(entries[name], args) for name in self.image_names)
        self.net = mlp(vector_size + image_features, args.units or 128, args.layers, self.actions.size)
        self.batch_size = args.batch_size or (64 if self.image_names else 256)

    def predict(self, rows: Tensors) -> Tensor:
        """Unclipped actions, where the bounds are ±1, or logits. (..., A)"""
        features = [self.moments.standardise(rows["inputs"]).clamp(-10, 10)]
        for name, encoder in zip(self.image_names, self.encoders, strict=True):
            features.append(encoder(rows[name]))
        return self.net(torch.cat(features, -1))

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """One observation as the data set stores it: each image under its name, and the rest as `inputs`."""
        entries = common.by_name(obs)
        row = {}
        for name, encoder in zip(self.image_names, self.encoders, strict=True):
            row[name] = encoder.prepare(entries.pop(name))
        row["inputs"] = common.flat(entries) if entries else torch.zeros(0)
        return row

    def blank_row(self) -> Tensors:
        return self.prepare(common.as_tensors(common.blank_obs(self.space), self.space))

    def fit_statistics(self, replay: Replay) -> None:
        stored = min(replay.count, replay.capacity)
        vectors = replay.columns["inputs"][:stored]
        if vectors.numel():
            self.moments.fit(vectors)
        for name, encoder in zip(self.image_names, self.encoders, strict=True):
            sample = replay.columns[name][: stored : 1 + stored // 256]
            encoder.moments.fit(sample.flatten().float())

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        """What --export writes: an observation to an action in the environment's units."""
        return self.actions.to_env(self.predict(self.prepare(obs))), state


# ---- One update ----


def imitation_loss(policy: Policy | GraphPolicy, batch: Tensors) -> Tensor:
    """The mean squared error from the expert's labels, or for discrete actions the cross-entropy."""
    prediction = policy.predict(batch)
    if isinstance(policy.actions, common.DiscreteActions):
        return F.cross_entropy(prediction, batch["label"])
    return F.mse_loss(prediction, batch["label"])


def expert_share(step: int, args: Args) -> float:
    """The probability that the expert acts (DAgger's β): q = max(decay^n, floor) in round n = 1, 2, ..."""
    return max(args.expert_decay ** (1 + step // args.round_steps), args.min_expert_share)


class DAgger(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = device
        policy_class = GraphPolicy if isinstance(observation_space, Graph) else Policy
        self.policy: Policy | GraphPolicy = policy_class(observation_space, action_space, args).to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.lr, fused=True)
        self.imitation_loss = torch.compile(imitation_loss, disable=not args.compile)

    @torch.no_grad()
    def act(self, seen: Tensors) -> Tensor:
        """The learner's actions for rows like the data set's, in the environment's units and on the CPU."""
        rows = {name: value.to(self.device) for name, value in seen.items()}
        return self.policy.actions.to_env(self.policy.predict(rows)).cpu()

    def update(self, batch: Tensors) -> Tensors:
        loss = self.imitation_loss(self.policy, batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"losses/imitation": loss.detach()}


# ---- The loop ----


def learn(agent: DAgger, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    replay = make_replay(agent, args)
    experts = [] if args.expert == "corrections" else [Expert(args.expert, x, FLAGS, trial=x is env) for x in envs]
    files = experts[0].files if experts else ()
    seen = common.Memory({name: x.expand(len(envs), *x.shape) for name, x in agent.policy.blank_row().items()})
    run.initialise(agent, args.init, Moments)
    run.start(envs, agent, replay, files, expert=experts, player=seen, optimizer=agent.optimizer)
    if run.result:
        return

    begin_episodes(agent, envs, seen)
    while run.step < args.total_timesteps:
        if experts:
            step_with_expert(agent, envs, experts, seen, replay, expert_share(run.step, args))
        else:
            step_with_corrections(agent, envs, seen, replay)

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        if replay.count:
            for _ in range(rounds_due(previous, run.step, args)):
                fit(agent, replay, run)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))

        envs.reset()
        seen |= observe(agent, envs, seen["inputs"])
        run.checkpoint()

    if not replay.count:
        common.say('No update was made, as no step was overruled. A wrapper reports that as info["intervene_action"].')
    elif not agent.optimizer.state:
        common.say("No update was made: with --init, that takes a whole round. Raise --total-timesteps.")


def step_with_expert(
    agent: DAgger, envs: common.Envs, experts: list[Expert], seen: Tensors, replay: Replay, share: float
) -> None:
    # The expert labels every state, whoever acts in it.
    labels = torch.stack([expert.label() for expert in experts])
    for row in common.each_row(seen | {"label": agent.policy.actions.from_env(labels)}):
        replay.add(row)

    # In each environment, a coin decides whether the expert or the learner acts.
    expert_acts = torch.rand(len(envs)) < share
    actions = agent.act(seen).to(labels.dtype)
    actions[expert_acts] = labels[expert_acts]
    envs.step(actions)


def step_with_corrections(agent: DAgger, envs: common.Envs, seen: Tensors, replay: Replay) -> None:
    """HG-DAgger: the learner acts, and only the steps at which it is overruled get a label."""
    envs.step(agent.act(seen))
    for row, env in zip(common.each_row(seen), envs, strict=True):
        if env.overruled:
            replay.add(row | {"label": agent.policy.actions.from_env(env.action)})


def rounds_due(previous: int, step: int, args: Args) -> int:
    """The rounds that have ended since step `previous`. The budget's end closes a last, short one."""
    if args.init and step < args.round_steps:  # too few labels to improve on a trained policy
        return 0
    rounds = step // args.round_steps - previous // args.round_steps
    return max(rounds, 1) if step >= args.total_timesteps else rounds


def fit(agent: DAgger, replay: Replay, run: common.Run) -> None:
    """A round's gradient steps, on the aggregated data set."""
    agent.policy.fit_statistics(replay)
    for _ in range(agent.args.updates):
        metrics = agent.update(replay.sample(agent.policy.batch_size, agent.device))
        common.require_finite(metrics, run.step)
    if run.due("losses", agent.args.log_every):
        share = {"charts/expert_share": expert_share(run.step - 1, agent.args)}
        run.log(metrics if agent.args.expert == "corrections" else metrics | share)


def observe(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensors:
    """What the policy sees now, as rows of the data set. Only a swarm needs its previous `inputs`."""
    if isinstance(agent.policy, Policy):
        return torch.vmap(agent.policy.prepare)(envs.obs())
    return {"inputs": hear(agent, envs, inputs)}


def begin_episodes(agent: DAgger, envs: common.Envs, seen: common.Memory) -> None:
    """Reset the environments that have no episode in progress. Those that were resumed keep what they have seen."""
    envs.reset()
    resumed = ~envs.first
    for name, rows in observe(agent, envs, seen["inputs"]).items():
        rows[resumed] = seen[name][resumed]
        seen[name] = rows


def make_player(agent: DAgger) -> common.Player:
    def act(envs: common.Batch, inputs: Tensor) -> tuple[Tensor, Tensor]:
        seen = observe(agent, envs, inputs)
        return agent.act(seen), seen["inputs"]

    return common.Player(act, agent.policy.blank_row()["inputs"])


# ---- The data set, and its statistics ----


class Replay:
    """The aggregated data set: a circular buffer of the policy's inputs and the expert's labels."""

    def __init__(self, capacity: int, example: Tensors) -> None:
        row_bytes = sum(value.nbytes for value in example.values())
        common.require_memory(capacity * row_bytes, f"A replay of {capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: torch.empty(capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}
        self.capacity = capacity
        self.count = 0

    def add(self, row: Tensors) -> None:
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        self.count += 1

    def sample(self, rows: int, device: torch.device | str = "cpu") -> Tensors:
        index = torch.randint(min(self.count, self.capacity), (rows,))
        return {name: column[index].to(device) for name, column in self.columns.items()}


def make_replay(agent: DAgger, args: Args) -> Replay:
    row = agent.policy.blank_row()
    label = torch.zeros(*row["inputs"].shape[:-1], agent.policy.actions.size)
    most_steps = args.total_timesteps + args.num_envs - 1
    return Replay(min(args.buffer_size, most_steps), row | {"label": label})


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


# ---- Images ----

IMAGE_FEATURES = 64


def is_image(space: gym.Space) -> bool:
    return isinstance(space, Box) and common.is_image(space)


def narrow_range(space: Box) -> tuple[int, int] | None:
    """The bounds of a uint8 image that uses less than 0 to 255, such as planes of 0s and 1s."""
    if space.dtype != "uint8":
        return None
    low, high = int(space.low.min()), int(space.high.max())
    return (low, high) if 0 < high - low < 255 else None


class ImageEncoder(nn.Module):
    """A CNN whose convolutions halve the image's sides to 6 or less. Stacked frames are channels."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        frames, channels, height, width = common.as_frames(torch.empty(space.shape)).shape
        self.sides = (min(height, args.image_size), min(width, args.image_size))
        self.stretched = narrow_range(space) if args.scale_by_bounds else None  # becomes 0 to 255
        self.moments = Moments(())

        halvings = max(1, math.ceil(math.log2(max(self.sides) / 6)))
        depths = [frames * channels] + [args.cnn_depth * 2**i for i in range(halvings)]
        self.net = nn.Sequential()
        for before, after in pairwise(depths):
            self.net.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.ReLU()])
        cells = math.prod(math.ceil(side / 2**halvings) for side in self.sides)
        self.net.extend([nn.Flatten(-3), nn.Linear(depths[-1] * cells, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES)])

    def prepare(self, image: Tensor) -> Tensor:
        """As the data set stores it, on the CPU: (channels, height, width), shrunk, and still uint8 if it was."""
        frames = common.as_frames(image).float()
        if self.stretched:  # or rounding would erase what is left of a 0/1 plane
            low, high = self.stretched
            frames = ((frames - low) * (255 / (high - low))).clamp(0, 255)
        small = F.adaptive_avg_pool2d(frames, self.sides).flatten(0, 1)
        return small.round().to(image.dtype) if image.dtype == torch.uint8 else small

    def forward(self, images: Tensor) -> Tensor:
        return self.net(self.moments.standardise(images))


# ---- Swarms: the delayed aggregation graph neural network ----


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


def hear(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensor:
    """Each swarm's taps after its latest graph. A reset zeroes them. (environments, N, K F), before and after"""
    heard = []
    for env, taps in zip(envs, inputs.unflatten(-1, (agent.args.taps, -1)), strict=True):
        require(len(env.obs.nodes) == len(taps), "The graph must have one node for each row of the action.")
        before = torch.zeros_like(taps) if env.first else taps
        heard.append(aggregate(before, env.obs))
    return torch.stack(heard).flatten(-2)


def one_node(space: gym.Space) -> Box:
    """One robot's action space. All robots share one policy."""
    box = common.action_box(space)
    return Box(box.low[0], box.high[0], dtype=box.dtype.type)


class GraphPolicy(nn.Module):
    """One MLP on each robot's own taps. Aggregation has no weights, so the data set holds taps and no graphs."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.robots, features = common.graph_sizes(observation_space, action_space)
        self.taps_space = Box(-np.inf, np.inf, (args.taps, features))  # one robot's
        self.actions = common.BoxActions(one_node(action_space))
        self.net = mlp(args.taps * features, args.units or 32, args.layers, self.actions.size)
        self.batch_size = args.batch_size or 20

    def predict(self, rows: Tensors) -> Tensor:
        """Unclipped actions, where the bounds are ±1. (..., K F) -> (..., A)"""
        return self.net(rows["inputs"])

    def blank_row(self) -> Tensors:
        return {"inputs": torch.zeros(self.robots, math.prod(self.taps_space.shape))}

    def fit_statistics(self, replay: Replay) -> None:
        """It has none: a robot's features are too heavy-tailed to be standardised."""

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What --export writes: one robot's taps to its action, in the environment's units."""
        return self.actions.to_env(self.net(obs.flatten())), state


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, paper=PAPER)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
            agent = run.build(DAgger, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            run.finish(common.evaluate(player, args))
        source = agent.policy.taps_space if isinstance(agent.policy, GraphPolicy) else env
        return common.conclude(run, source, player, agent.policy, agent.policy.actions.facts)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
