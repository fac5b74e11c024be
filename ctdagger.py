"""DAgger with a convexified GNN: a swarm policy whose fit is a convex problem, and which goes on adapting in flight.

    python ctdagger.py                  # 100 robots learn to flock
    python ctdagger.py --half-convex

Papers: Cohen and Agmon, Convexified Graph Neural Networks for Distributed Control in Robotic Swarms, IJCAI 2021;
Zhang, Liang and Wainwright, Convexified Convolutional Neural Networks, ICML 2017, https://arxiv.org/abs/1609.01000.
The first gives the idea. The kernel, the projection and the online step here are this project's own: the second
paper's relaxation, applied to the taps of dagger.py. docs/ctdagger.md says what is convex and what is not.

The file reads: aggregation, policy, update, online step, loop, acting online, data set.
Shapes: B time steps, N robots, K taps, F features of a robot, D = F + m kernel features, C action components.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, GraphInstance
from torch import Tensor, nn

import common
from common import Count, Fraction, FromTask, LayersOr0, NonNegative, Positive, Size, SizeOr0, Whole, require
from folio_envs.experts import Expert

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """DAgger with a convexified GNN. Rerun a command to resume its run."""

    env: str = "folio_envs:Flocking-v0"  # Gymnasium id, with Graph observations and info["expert_action"]
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"n_agents": 50}'
    total_timesteps: Count = 6000  # training budget, in environment steps; the expert labels each one
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    eval_every: Whole = 10_000  # steps between evaluations during training, which choose best.pt; 0 is none

    # Data collection
    round_steps: Count = 200  # environment steps per DAgger round
    expert_decay: Fraction = 0.9  # per-round decay of the probability that the expert acts; 1 is behaviour cloning
    min_expert_share: Fraction = 0.5  # lower bound on that probability
    buffer_size: Count = 100_000  # capacity of the aggregated data set, in time steps

    # Supervised learning
    updates: Count = 100  # gradient steps per round
    batch_size: Count = 20  # B, time steps per minibatch
    lr: Positive = 1e-3  # learning rate of the policy

    # The policy
    taps: Size = 3  # K, filter taps of the GNN: a robot hears from up to K - 1 hops away
    random_features: SizeOr0 = 64  # m, random Fourier features that approximate the Gaussian (RBF) kernel
    kernel_gamma: Positive = 0.02  # γ in that kernel, exp(-γ |s - s'|²)
    radius: Positive = 5.0  # ρ, the bound on the nuclear norm of A

    # The half-convex variant
    half_convex: bool = False  # add an MLP's output to the convex model's
    layers: LayersOr0 = 2  # that MLP's hidden layers
    units: Size = 32  # width of each of those layers

    # At test time
    online: bool = True  # the scored and exported robots adapt their own copies of A as they fly
    online_lr: FromTask[NonNegative] = 0.01  # η, learning rate of the online step


def task_defaults(env: common.Recorder, args: Args) -> dict[str, float]:
    """The online loss curves as the square of an action's effect on the velocity, so η falls with that."""
    if not args.online:
        return {}
    push = push_of(env)
    rate = 1e-4 / push**2
    rate *= min(1, 0.1 / push)  # stronger robots align at once, and adapting would only bunch them up
    return {"online_lr": float(f"{rate:.3g}")}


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


def hear(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensor:
    """Each swarm's taps after its latest graph. A reset zeroes them. (environments, N, K F), before and after"""
    heard = []
    for env, taps in zip(envs, inputs.unflatten(-1, (agent.args.taps, -1)), strict=True):
        require(len(env.obs.nodes) == len(taps), "The graph must have one node for each row of the action.")
        before = torch.zeros_like(taps) if env.first else taps
        heard.append(aggregate(before, env.obs))
    return torch.stack(heard).flatten(-2)


# ---- The policy ----


def mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    net = nn.Sequential()
    for _ in range(layers):
        net.extend([nn.Linear(inputs, units), nn.Tanh()])
        inputs = units
    return net.append(nn.Linear(inputs, outputs))


def one_node(space: gym.Space) -> Box:
    """One robot's action space. All robots share one policy."""
    box = common.action_box(space)
    return Box(box.low[0], box.high[0], dtype=box.dtype.type)


class Policy(nn.Module):
    """u[c] = Σ_k φ(Yᵏ) · A[:, C k + c]: a one-layer GNN whose filters have become the low-rank structure of A."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, args: Args) -> None:
        super().__init__()
        self.robots, features = common.graph_sizes(observation_space, action_space)
        self.taps = args.taps
        self.taps_space = Box(-np.inf, np.inf, (args.taps, features))  # one robot's
        self.actions = common.BoxActions(one_node(action_space))

        m = args.random_features
        self.frequencies = nn.Buffer(math.sqrt(2 * args.kernel_gamma) * torch.randn(features, m))  # Ω, never trained
        self.phases = nn.Buffer(2 * math.pi * torch.rand(m))  # ψ, likewise
        self.matrix = nn.Parameter(torch.zeros(features + m, args.taps * self.actions.size))  # A

        self.net: nn.Sequential | None = None
        if args.half_convex:
            self.net = mlp(args.taps * features, args.units, args.layers, self.actions.size)

    def kernel_features(self, inputs: Tensor) -> Tensor:
        """φ(y) = [s, √(2/m) cos(Ωᵀs + ψ)] with s = asinh(y), for each tap. (..., K F) -> (..., K, D)

        φ(y) · φ(y') approximates the kernel s · s' + exp(-γ |s - s'|²).
        """
        s = inputs.unflatten(-1, (self.taps, -1)).asinh()
        cosines = F.linear(s, self.frequencies.T, self.phases).cos()
        return torch.cat([s, math.sqrt(2) * cosines / math.sqrt(len(self.phases))], -1)

    def predict(self, inputs: Tensor, copies: Tensor | None = None) -> Tensor:
        """Unclipped actions, from A or from each robot's copy of it (N, D, K C). (..., K F) -> (..., C)"""
        matrix = self.matrix if copies is None else copies
        by_tap = matrix.unflatten(-1, (self.taps, -1))  # (..., D, K, C)
        action = torch.einsum("...kd,...dkc->...c", self.kernel_features(inputs), by_tap)
        return action if self.net is None else action + self.net(inputs)

    def blank_row(self) -> Tensors:
        return {"inputs": torch.zeros(self.robots, math.prod(self.taps_space.shape))}

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What --no-online exports: one robot's taps to its action, in the environment's units."""
        return self.actions.to_env(self.predict(obs.flatten())), state


def project(matrix: Tensor, radius: float) -> Tensor:
    """Π(A), the projection onto the nuclear-norm ball: singular values sum to at most ρ. Leading axes are a batch.

    Each σ is soft-thresholded by θ = max(0, max_j (σ_1 + ... + σ_j - ρ) / j), which is what lowers the rank.
    """
    u, sigma, vh = torch.linalg.svd(matrix, full_matrices=False)
    excess = (sigma.cumsum(-1) - radius) / torch.ones_like(sigma).cumsum(-1)
    theta = excess.amax(-1, keepdim=True).clamp(min=0)
    return (u * (sigma - theta).clamp(min=0)[..., None, :]) @ vh


# ---- One update ----


def imitation_loss(policy: Policy, batch: Tensors) -> Tensor:
    """The squared error, averaged over steps, robots and components. It is convex in A."""
    return F.mse_loss(policy.predict(batch["inputs"]), batch["label"])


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
        self.policy = Policy(observation_space, action_space, args).to(device)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.lr, fused=True)
        self.imitation_loss = torch.compile(imitation_loss, disable=not args.compile)

    @torch.no_grad()
    def act(self, seen: Tensors) -> Tensor:
        """The frozen policy's actions for rows like the data set's, in the environment's units and on the CPU."""
        return self.policy.actions.to_env(self.policy.predict(seen["inputs"].to(self.device))).cpu()

    def update(self, batch: Tensors) -> Tensors:
        loss = self.imitation_loss(self.policy, batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

        matrix = self.policy.matrix.detach()
        matrix.copy_(project(matrix.nan_to_num(), self.args.radius))  # on NaN the SVD would raise before the loop can
        return {"losses/imitation": loss.detach()}


# ---- The online step: no expert, and nothing but what neighbours say ----

SLIP = [0, 3]  # where Flocking's features hold α = Σ_j (v_i - v_j)


def online_gradients(policy: Policy, inputs: Tensor, actions: Tensor, degrees: Tensor, push: float) -> Tensor:
    """G_i, the gradient of |e_i|² / 2 in robot i's copy of A. (N, K F), (N, C), (N,) -> (N, D, K C)

    e_i = α_i / d_i + g dt u_i is its next velocity less its neighbours' mean, or 0 if it has none. `push` is g dt.
    """
    degrees = degrees[:, None]
    errors = torch.where(degrees > 0, inputs[:, SLIP] / degrees.clamp(min=1) + push * actions, 0)
    return torch.einsum("nkd,nc->ndkc", policy.kernel_features(inputs), push * errors).flatten(2)


def mix(copies: Tensor, links: Tensor, degrees: Tensor) -> Tensor:
    """Consensus, Σ_j M_ij A_j. The Metropolis weight of a link is 1 / (1 + max(d_i, d_j)), and M_ii has the rest."""
    i, j = links.T
    weights = 1 / (1 + degrees[i].maximum(degrees[j]))
    neighbours = torch.sparse_coo_tensor(links.T, weights, (len(copies), len(copies)), check_invariants=False)
    own = 1 - weights.new_zeros(len(copies)).index_add(0, i, weights)
    return own[:, None, None] * copies + (neighbours @ copies.flatten(1)).view_as(copies)


def local_step(
    policy: Policy, copies: Tensor, mixed: Tensor, inputs: Tensor, degrees: Tensor, push: float, args: Args
) -> tuple[Tensor, Tensor]:
    """Each robot acts on its own A_i, and then A_i ← Π(mixed_i - η G_i). Returns the actions and new copies."""
    actions = policy.predict(inputs, copies)
    gradients = online_gradients(policy, inputs, actions, degrees, push)
    return actions, project(mixed - args.online_lr * gradients, args.radius)


def online_step(
    policy: Policy, copies: Tensor, inputs: Tensor, links: Tensor, push: float, args: Args
) -> tuple[Tensor, Tensor]:
    """The whole swarm's step: consensus, and then each robot's own."""
    degrees = links[:, 0].bincount(minlength=len(copies))
    return local_step(policy, copies, mix(copies, links, degrees), inputs, degrees, push, args)


# ---- The loop ----


def learn(agent: DAgger, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    replay = make_replay(agent, args)
    experts = [Expert("", each, flags="", trial=each is env) for each in envs]
    seen = common.Memory({name: x.expand(len(envs), *x.shape) for name, x in agent.policy.blank_row().items()})
    run.initialise(agent, args.init)
    run.start(envs, agent, replay, player=seen, optimizer=agent.optimizer)
    if run.result:
        return

    begin_episodes(agent, envs, seen)
    while run.step < args.total_timesteps:
        # The expert labels every state, whoever acts in it.
        labels = torch.stack([expert.label() for expert in experts])
        for row in common.each_row(seen | {"label": agent.policy.actions.from_env(labels)}):
            replay.add(row)

        # In each environment, a coin decides whether the expert or the learner acts.
        expert_acts = torch.rand(len(envs)) < expert_share(run.step, args)
        actions = agent.act(seen).to(labels.dtype)
        actions[expert_acts] = labels[expert_acts]
        envs.step(actions)

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        for _ in range(rounds_due(previous, run.step, args)):
            fit(agent, replay, run)
        if run.evaluation_due():
            run.log_evaluation(common.validate(scored_player(agent), args, envs))

        envs.reset()
        seen |= observe(agent, envs, seen["inputs"])
        run.checkpoint()

    if not agent.optimizer.state:
        common.say("No update was made: with --init, that takes a whole round. Raise --total-timesteps.")


def rounds_due(previous: int, step: int, args: Args) -> int:
    """The rounds that have ended since step `previous`. The budget's end closes a last, short one."""
    if args.init and step < args.round_steps:  # too few labels to improve on a trained policy
        return 0
    rounds = step // args.round_steps - previous // args.round_steps
    return max(rounds, 1) if step >= args.total_timesteps else rounds


def fit(agent: DAgger, replay: Replay, run: common.Run) -> None:
    """A round's gradient steps, on the aggregated data set."""
    for _ in range(agent.args.updates):
        metrics = agent.update(replay.sample(agent.args.batch_size, agent.device))
        common.require_finite(metrics, run.step)
    if run.due("losses", agent.args.log_every):
        sigmas = torch.linalg.svdvals(agent.policy.matrix.detach())
        metrics |= {f"charts/singular_value_{index}": sigma for index, sigma in enumerate(sigmas, 1)}
        run.log(metrics | {"charts/expert_share": expert_share(run.step - 1, agent.args)})


def observe(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensors:
    """What the policy sees now, as rows of the data set."""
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


# ---- Acting with the online step ----


def push_of(env: common.Recorder) -> float:
    """g dt, the change of velocity that an action of 1 makes."""
    return env.get_wrapper_attr("gain") * env.get_wrapper_attr("dt")


def adapt(agent: DAgger, env: common.Recorder, inputs: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    """The online step of one swarm, with its actions in the environment's units."""
    links = torch.tensor(env.obs.edge_links, device=agent.device)
    actions, copies = online_step(agent.policy, copies, inputs.to(agent.device), links, push_of(env), agent.args)
    return agent.policy.actions.to_env(actions), copies


def make_online_player(agent: DAgger) -> common.Player:
    """At each reset every robot takes a fresh copy of A. The trained A is never written to."""

    def act(envs: common.Batch, state: Tensors) -> tuple[Tensor, Tensors]:
        inputs = hear(agent, envs, state["inputs"])
        steps = [adapt(agent, env, inputs[i], state["copies"][i]) for i, env in enumerate(envs)]
        actions, copies = zip(*steps, strict=True)
        return torch.stack(actions), {"inputs": inputs, "copies": torch.stack(copies)}

    copies = agent.policy.matrix.detach().expand(agent.policy.robots, -1, -1)
    return common.Player(act, agent.policy.blank_row() | {"copies": copies})


def scored_player(agent: DAgger) -> common.Player:
    return make_online_player(agent) if agent.args.online else make_player(agent)


class Robot(nn.Module):
    """What --export writes: one robot, whose state is A_i - A. The caller passes the messages, `mixed` among them."""

    def __init__(self, agent: DAgger, push: float) -> None:
        super().__init__()
        self.policy = agent.policy
        self.args = agent.args
        self.push = push
        self.state_size = agent.policy.matrix.numel()
        mixed = Box(-np.inf, np.inf, (self.state_size,))  # Σ_j M_ij state_j, over the robot and its neighbours
        self.space = Dict(taps=agent.policy.taps_space, degree=Box(0, np.inf, ()), mixed=mixed)

    def forward(self, obs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        trained = self.policy.matrix[None]  # as a swarm of one
        own = trained + state.view_as(trained)
        mixed = trained + obs["mixed"].view_as(trained)
        inputs = obs["taps"].flatten()[None]
        action, adapted = local_step(self.policy, own, mixed, inputs, obs["degree"][None], self.push, self.args)
        return self.policy.actions.to_env(action[0]), (adapted - trained).flatten()


def require_flocking(env: common.Recorder) -> None:
    _, features = common.graph_sizes(env.observation_space, env.action_space)
    flocks = features == 6 and env.has_wrapper_attr("gain") and env.has_wrapper_attr("dt")
    require(flocks, "The online step needs Flocking's six features, gain and dt. Pass --no-online.")


# ---- The data set ----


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


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    require(not (args.online and args.onnx), "ONNX has no SVD for the online step. Pass --no-online, or drop --onnx.")
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with common.make_env(args) as env:
            if args.online:
                require_flocking(env)
            run.choose(task_defaults(env, args))
            agent = run.build(DAgger, env.observation_space, env.action_space, args)
            robot = Robot(agent, push_of(env)) if args.online else None
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        player = scored_player(agent)
        if not run.result or args.render:
            scores = common.evaluate(player, args)
            if args.online:
                frozen = common.evaluate(make_player(agent), replace(args, render=False))
                scores |= {f"frozen_{name}": value for name, value in frozen.items()}
            run.finish(scores)

        facts = agent.policy.actions.facts
        if robot is None:
            return common.conclude(run, agent.policy.taps_space, player, agent.policy, facts)
        return common.conclude(run, robot.space, player, robot, facts | {"state_size": robot.state_size})


if __name__ == "__main__":
    train(common.parse_args(Args))
