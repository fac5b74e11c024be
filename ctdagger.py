"""DAgger with a convexified GNN: a swarm policy whose fit is a convex problem, and which goes on adapting in flight.

    python ctdagger.py                  # 100 robots learn to flock; scores the frozen and the online policy
    python ctdagger.py --half-convex

Papers: Cohen and Agmon, Convexified Graph Neural Networks for Distributed Control in Robotic Swarms, IJCAI 2021;
Zhang, Liang and Wainwright, Convexified Convolutional Neural Networks, ICML 2017, https://arxiv.org/abs/1609.01000.
The first gives the idea. The kernel, the projection and the online step here are this project's own: the second
paper's relaxation, applied to the taps of dagger.py. docs/ctdagger.md says what is convex and what is not.

The file reads: aggregation, policy, update, online step, loop. Scaling and the data set follow.
Shapes: B time steps, N robots, K taps, F features of a robot, D = F + m kernel features, C action components.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, GraphInstance
from torch import Tensor, nn

import common
from common import Count, Fraction, NonNegative, Positive, Size, SizeOr0, Whole, make_env, require
from folio_envs.experts import Expert

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """DAgger with a convexified GNN. Rerun a command to resume its run."""

    env: str = "folio_envs:Flocking-v0"  # Gymnasium id, with Graph observations and info["expert_action"]
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"n_agents": 50}'
    total_timesteps: Count = 6000  # training budget, in environment steps; the expert labels each one
    eval_every: Whole = 10_000  # steps between evaluations; 0 is only at the end, with at most --num-envs open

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
    half_convex: bool = False  # add an MLP's output to the convex model's
    layers: SizeOr0 = 2  # that MLP's hidden layers
    units: Size = 32  # width of each of those layers

    # At test time
    online: bool = True  # in the final evaluation, also score robots that adapt their own copies of A
    online_lr: NonNegative = 0.01  # η, learning rate of the online step

    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit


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


def mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    sizes = [inputs] + [units] * layers
    hidden = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))


class Policy(nn.Module):
    """u[c] = Σ_k φ(Yᵏ) · A[:, C k + c]: a one-layer GNN whose filters have become the low-rank structure of A."""

    def __init__(self, features: int, actions: common.BoxActions, args: Args) -> None:
        super().__init__()
        self.actions, self.taps, m = actions, args.taps, args.random_features
        self.frequencies = nn.Buffer(math.sqrt(2 * args.kernel_gamma) * torch.randn(features, m))  # Ω, never trained
        self.phases = nn.Buffer(2 * math.pi * torch.rand(m))  # ψ, likewise
        self.matrix = nn.Parameter(torch.zeros(features + m, args.taps * actions.size))  # A
        self.net = mlp(args.taps * features, args.units, args.layers, actions.size) if args.half_convex else None

    def kernel_features(self, inputs: Tensor) -> Tensor:
        """φ(y) = [s, √(2/m) cos(Ωᵀs + ψ)] with s = asinh(y), for each tap. (..., K F) -> (..., K, D)

        φ(y) · φ(y') approximates the kernel s · s' + exp(-γ |s - s'|²).
        """
        s = inputs.unflatten(-1, (self.taps, -1)).asinh()
        cosines = F.linear(s, self.frequencies.T, self.phases).cos()
        return torch.cat([s, math.sqrt(2) * cosines / math.sqrt(len(self.phases))], -1)

    def predict(self, inputs: Tensor, copies: Tensor | None = None) -> Tensor:
        """Unclipped actions, from A or from each robot's copy of it (N, D, K C). (..., K F) -> (..., C)"""
        matrix = (self.matrix if copies is None else copies).unflatten(-1, (self.taps, -1))
        action = torch.einsum("...kd,...dkc->...c", self.kernel_features(inputs), matrix)
        return action if self.net is None else action + self.net(inputs)

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What --export writes: one robot's taps to its frozen action, in the environment's units."""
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
        self.args, self.device = args, device
        self.input_shape = input_shape(observation_space, action_space, args)

        self.policy = Policy(self.input_shape[-1] // args.taps, common.BoxActions(one_node(action_space)), args).to(
            device
        )
        self.optimizer = torch.optim.Adam(self.policy.parameters(), args.lr, fused=True)
        self.imitation_loss = torch.compile(imitation_loss, disable=not args.compile)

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
    errors = (inputs[:, SLIP] / degrees.clamp(min=1) + push * actions) * (degrees > 0)
    return torch.einsum("nkd,nc->ndkc", policy.kernel_features(inputs), push * errors).flatten(2)


def mix(copies: Tensor, links: Tensor, degrees: Tensor) -> Tensor:
    """Consensus, Σ_j M_ij A_j. The Metropolis weight of a link is 1 / (1 + max(d_i, d_j)), and M_ii has the rest."""
    i, j = links.T
    weights = 1 / (1 + degrees[i].maximum(degrees[j]))
    neighbours = torch.sparse_coo_tensor(links.T, weights, (len(copies),) * 2, check_invariants=False)
    own = 1 - weights.new_zeros(len(copies)).index_add(0, i, weights)
    return own[:, None, None] * copies + (neighbours @ copies.flatten(1)).view_as(copies)


def online_step(
    policy: Policy, copies: Tensor, inputs: Tensor, links: Tensor, push: float, args: Args
) -> tuple[Tensor, Tensor]:
    """Each robot acts on its own A_i, and then A_i ← Π(Σ_j M_ij A_j - η G_i). Returns the actions and new copies."""
    degrees = links[:, 0].bincount(minlength=len(copies))
    actions = policy.predict(inputs, copies)
    gradients = online_gradients(policy, inputs, actions, degrees, push)
    return actions, project(mix(copies, links, degrees) - args.online_lr * gradients, args.radius)


# ---- The loop ----


def learn(agent: DAgger, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs, replay = common.Envs(env, args), make_replay(agent, args)
    experts = [Expert("", each, flags="", trial=each is env) for each in envs]
    seen = common.Memory({name: x.expand(len(envs), *x.shape) for name, x in blank_row(agent).items()})
    run.initialise(agent, args.init)
    run.start(envs, agent, replay, player=seen, optimizer=agent.optimizer)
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
    for _ in range(agent.args.updates):
        metrics = agent.update(replay.sample(agent.args.batch_size, agent.device))
        common.require_finite(metrics, run.step)
    if run.due("losses", agent.args.log_every):
        sigmas = torch.linalg.svdvals(agent.policy.matrix.detach())
        metrics |= {f"charts/singular_value_{index}": sigma for index, sigma in enumerate(sigmas, 1)}
        run.log(metrics | {"charts/expert_share": expert_share(run.step - 1, agent.args)})


def hear(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensor:
    """Each swarm's taps after its latest graph. A reset zeroes them. (environments, N, K F), before and after"""
    heard = []
    for env, taps in zip(envs, inputs.unflatten(-1, (agent.args.taps, -1)), strict=True):
        require(len(env.obs.nodes) == len(taps), "The graph must have one node for each row of the action.")
        heard.append(aggregate(torch.zeros_like(taps) if env.first else taps, env.obs))
    return torch.stack(heard).flatten(-2)


def observe(agent: DAgger, envs: common.Batch, inputs: Tensor) -> Tensors:
    return {"inputs": hear(agent, envs, inputs)}


@torch.no_grad()
def decide(agent: DAgger, seen: Tensors) -> Tensor:
    return agent.policy.actions.to_env(agent.policy.predict(seen["inputs"].to(agent.device)))


def make_player(agent: DAgger) -> common.Player:
    def act(envs: common.Batch, inputs: Tensor) -> tuple[Tensor, Tensor]:
        seen = observe(agent, envs, inputs)
        return decide(agent, seen), seen["inputs"]

    return common.Player(act, torch.zeros(agent.input_shape))


def adapt(agent: DAgger, env: common.Recorder, inputs: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    """The online step of one swarm, with its actions in the environment's units."""
    push = env.get_wrapper_attr("gain") * env.get_wrapper_attr("dt")
    links = torch.tensor(env.obs.edge_links, device=agent.device)
    actions, copies = online_step(agent.policy, copies, inputs.to(agent.device), links, push, agent.args)
    return agent.policy.actions.to_env(actions), copies


def make_online_player(agent: DAgger) -> common.Player:
    """At each reset every robot takes a fresh copy of A. The trained A is never written to."""

    def act(envs: common.Batch, state: Tensors) -> tuple[Tensor, Tensors]:
        inputs = hear(agent, envs, state["inputs"])
        actions, copies = zip(*map(partial(adapt, agent), envs, inputs, state["copies"]), strict=True)
        return torch.stack(actions), {"inputs": inputs, "copies": torch.stack(copies)}

    copies = agent.policy.matrix.detach().expand(agent.input_shape[0], -1, -1)
    return common.Player(act, {"inputs": torch.zeros(agent.input_shape), "copies": copies})


def evaluate_online(agent: DAgger, args: Args) -> dict[str, float]:
    scores = common.evaluate(make_online_player(agent), replace(args, render=False))
    return {f"online_{name}": value for name, value in scores.items()}


# ---- Observations and actions: between the environment's units and the model's ----


def one_node(space: gym.Space) -> Box:
    """All nodes share one policy."""
    box = common.action_box(space)
    return Box(box.low[0], box.high[0], dtype=box.dtype.type)


def input_shape(observation_space: gym.Space, action_space: gym.Space, args: Args) -> tuple[int, ...]:
    robots, features = common.graph_sizes(observation_space, action_space)
    return robots, args.taps * features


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
    return {"inputs": torch.zeros(agent.input_shape)}


def make_replay(agent: DAgger, args: Args) -> Replay:
    label = torch.zeros(*agent.input_shape[:-1], agent.policy.actions.size)
    return Replay(min(args.buffer_size, args.total_timesteps + args.num_envs - 1), blank_row(agent) | {"label": label})


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with make_env(args) as env:
            agent = run.build(DAgger, env.observation_space, env.action_space, args)
            flocks = (
                agent.input_shape[-1] == 6 * args.taps and env.has_wrapper_attr("gain") and env.has_wrapper_attr("dt")
            )
            require(
                flocks or not args.online,
                "The online step needs Flocking's six features, gain and dt. Pass --no-online.",
            )
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            scores = common.evaluate(make_player(agent), args)
            run.finish(scores | (evaluate_online(agent, args) if args.online else {}))
        taps = Box(-np.inf, np.inf, (args.taps, agent.input_shape[-1] // args.taps))  # one robot's
        return common.conclude(run, taps, make_player(agent), agent.policy, agent.policy.actions.facts)


if __name__ == "__main__":
    train(common.parse_args(Args))
