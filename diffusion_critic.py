"""SfBC: offline RL with no actor. A diffusion model proposes actions like the data's, and a critic picks among them.

    python diffusion_critic.py                               # a car with two good ways to go, in 1-3 minutes
    python diffusion_critic.py --dataset my_data.hdf5 --env my_module:MyEnv-v0
    python diffusion_critic.py --dataset hopper-medium-v2 --preset paper

Papers: Chen et al., Offline Reinforcement Learning via High-Fidelity Generative Behavior Modeling, ICLR 2023,
https://arxiv.org/abs/2209.14548; and for the sampler, Lu et al., DPM-Solver, https://arxiv.org/abs/2206.00927.
Departures from the first (docs/diffusion_critic.md has the reasons):
- States are standardised, and candidates clipped to the bounds.
- Small networks and a short schedule. `--preset paper` has the authors'.

The file reads: diffusion, sampler, critic, acting, update, loop. The data and their normalisation follow.
Shapes: N transitions, M candidates for each; S state, A action.
"""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn
from tqdm import tqdm

import common
from common import Count, Fraction, NonNegative, Positive, Size, Whole, require
from folio_envs.data import Episodes, NoEnv, as_vector, choose_env, is_locomotion, make_env, normalised, read_offline

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """SfBC, from offline data. Rerun a command to resume its run."""

    env: str = ""  # Gymnasium id, to score in; by default the dataset's own, or with no dataset folio_envs:Car-v0
    dataset: str = ""  # a file, folder, D4RL id or Minari id (docs/data.md); by default the environment's get_dataset()
    total_timesteps: Whole = 0  # training budget, in updates; 0 is all stages, and more lengthens the last round
    preset: Literal["paper"] | None = None  # the authors' hyperparameters; other flags override them
    eval_every: Whole = 0  # updates between evaluations, beside those at the end of each stage

    # The behaviour model
    behavior: str = ""  # load the behaviour model from this checkpoint, and train the critic alone
    behavior_updates: Count = 5000  # gradient steps of the behaviour model
    behavior_lr: Positive = 3e-3  # learning rate of the behaviour model
    anneal_lr: bool = True  # anneal that learning rate to 0 over its stage
    network: Literal["small", "large"] = "small"  # an MLP, or a U-Net of dense blocks
    units: Size = 64  # scales every layer's width in that network; the authors' is 256
    standardise: bool = True  # normalise each entry of the state by the data set's mean and standard deviation

    # Sampling from it
    solver_calls: Count = 15  # D, DPM-Solver's network evaluations per action
    grid: Literal["time", "lambda"] = "time"  # space them evenly in t, or in the log signal-to-noise ratio

    # The critic
    rounds: Count = 2  # K, rounds of fitting the critic, with in-sample planning between them
    critic_updates: Count = 10_000  # gradient steps of the critic per round
    critic_lr: Positive = 1e-3  # learning rate of the critic
    critic_units: tuple[Size, ...] = (128, 128)  # widths of the critic's hidden layers
    batch_size: Count = 256  # transitions per update, for both networks
    reset_critic: bool = True  # start each round from the same initial weights, with a new optimiser
    gamma: Fraction = 0.99  # γ, the discount factor
    min_return_std: NonNegative = 0.0  # lower bound on v, the standard deviation by which targets are divided

    # In-sample planning
    planning_candidates: Count = 4  # M, actions sampled for each state of the data set
    alpha: NonNegative = 20.0  # α, the inverse temperature of the softmax over candidates in a state's value
    recursion: Literal["code", "paper"] = "code"  # take the maximum with V at the same time step, or at the next

    # Acting
    candidates: Count = 32  # actions sampled for each decision; 1 is the behaviour model alone
    sharpness: NonNegative = 100.0  # candidates are picked with probability ∝ exp(sharpness · q)
    picks: Whole = 0  # k, how many are picked and averaged; 0 is 4 for D4RL's locomotion tasks, else 1

    obs_keys: tuple[str, ...] = ()  # the entries of --dataset's observations to use, in order; NEW=OLD renames one
    join_entries: bool = False  # take all of those entries, joined in sorted order, whatever their names
    scale_updates: bool = True  # scale the preset's stage lengths, set for a million transitions, with the data

    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit


PAPER: dict[str, Any] = {
    "network": "large", "units": 256, "standardise": False, "behavior_updates": 586_000, "behavior_lr": 1e-4,
    "anneal_lr": False, "critic_units": (256, 256), "critic_updates": 24_400, "batch_size": 4096,
    "min_return_std": 0.1, "planning_candidates": 16,
}  # fmt: skip
EPOCHS = {"behavior_updates": 2400, "critic_updates": 100}  # the authors' passes over a million rows


# ---- The behaviour model: diffusion over actions ----


def noise_level(t: Tensor) -> tuple[Tensor, Tensor]:
    """α_t and σ_t of a_t = α_t a + σ_t z: the variance-preserving SDE, with β from 0.1 at t = 0 to 20 at t = 1."""
    log_alpha = -19.9 / 4 * t.square() - 0.05 * t
    return log_alpha.exp(), (-(2 * log_alpha).expm1()).sqrt()


def behavior_loss(behavior: nn.Module, state: Tensor, action: Tensor) -> Tensor:
    """The denoising loss E |ε(a_t, s, t) - z|², with t uniform and z standard normal."""
    t, noise = torch.empty_like(action[:, :1]).uniform_(1e-5, 1), torch.randn_like(action)
    alpha, sigma = noise_level(t)
    return (behavior(alpha * action + sigma * noise, state, t) - noise).square().sum(-1).mean()


def mlp(*sizes: int) -> nn.Sequential:
    hidden = [module for pair in pairwise(sizes[:-1]) for module in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-2], sizes[-1]))


def join(*parts: Tensor) -> Tensor:
    """Side by side. One that is shared, such as a time or a state, is repeated along the leading axes."""
    leading = max(part.shape[:-1] for part in parts)  # (N, M) before (N, 1) before ()
    return torch.cat([part.expand(*leading, -1) for part in parts], -1)


class TimeCode(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(30 * torch.randn(16))  # never trained
        self.linear = nn.Linear(32, 32)

    def forward(self, t: Tensor) -> Tensor:
        """(..., 1) -> (..., 32)"""
        angles = 2 * math.pi * self.frequencies * t
        return self.linear(torch.cat([angles.sin(), angles.cos()], -1))


class SmallNoiseNet(nn.Module):
    """ε(a_t, s, t). (..., A), (..., S), (..., 1) -> (..., A)"""

    def __init__(self, state_size: int, action_size: int, units: int) -> None:
        super().__init__()
        self.time = nn.Sequential(TimeCode(), nn.SiLU(), nn.Linear(32, 32))
        self.embed = nn.Linear(state_size + action_size, units - units // 8)
        self.net = mlp(self.embed.out_features + 32, 2 * units, units, units, units, action_size)

    def forward(self, noisy: Tensor, state: Tensor, t: Tensor) -> Tensor:
        return self.net(join(self.embed(join(state, noisy)), self.time(t)))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, context_size: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, outputs), nn.Linear(outputs, outputs)
        self.context = nn.Linear(context_size, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return F.silu(self.second(F.silu(self.first(x)) + self.context(context))) + self.skip(x)


class LargeNoiseNet(nn.Module):
    """The same ε as a U-Net: the action passes down and up, and state and time enter every block."""

    def __init__(self, state_size: int, action_size: int, units: int) -> None:
        super().__init__()
        wide, half = 2 * units, math.ceil(units / 2)
        self.time, self.embed, self.context = TimeCode(), nn.Linear(state_size, 32), mlp(64, half, half)
        self.down = nn.ModuleList(Block(*pair, half) for pair in pairwise([action_size, wide, units, half]))
        self.middle = Block(half, half, half)
        self.up = nn.ModuleList([Block(2 * half, units, half), Block(wide, wide, half)])
        self.last = nn.Linear(2 * wide, action_size)

    def forward(self, noisy: Tensor, state: Tensor, t: Tensor) -> Tensor:
        context = F.silu(self.context(join(F.silu(self.embed(state)), self.time(t))))
        x, skips = noisy, []
        for block in self.down:
            x = block(x, context)
            skips.append(x)

        x = self.middle(x, context)
        for block in self.up:
            x = block(join(skips.pop(), x), context)
        return self.last(join(skips.pop(), x))


# ---- Sampling: DPM-Solver integrates the probability-flow ODE from noise to an action ----


class Level(NamedTuple):
    t: float
    alpha: float
    sigma: float
    lam: float  # λ = log(α / σ)


def solver_grid(calls: int, spacing: str) -> list[Level]:
    """D + 1 noise levels, from t = 1 down to 0.001."""
    t = torch.linspace(1, 1e-3, calls + 1, dtype=torch.float64)
    if spacing == "lambda":
        first, last = torch.div(*noise_level(t[[0, -1]])).log().tolist()
        c = 39.8 * F.softplus(-2 * torch.linspace(first, last, calls + 1, dtype=torch.float64))
        t = c / (19.9 * (0.1 + (0.01 + c).sqrt()))  # the inverse of λ(t)

    alpha, sigma = noise_level(t)
    return [Level(*level) for level in torch.stack([t, alpha, sigma, (alpha / sigma).log()], 1).tolist()]


def solver_step(predict: Callable[[Tensor, float], Tensor], x: Tensor, levels: Sequence[Level]) -> Tensor:
    """From the first level to the last, exactly for the linear part. Each level between raises the order by one."""
    start, *between, end = levels
    noise = predict(x, start.t)

    def h(level: Level) -> float:
        return level.lam - start.lam

    def g(level: Level) -> float:
        return math.expm1(h(level)) / h(level) - 1

    def first_order(level: Level) -> Tensor:
        return level.alpha / start.alpha * x - level.sigma * math.expm1(h(level)) * noise

    if not between:
        return first_order(end)

    u, w = between[0], between[-1]
    change = predict(first_order(u), u.t) - noise
    if len(between) == 1:
        return first_order(end) - end.sigma * math.expm1(h(end)) * h(end) / (2 * h(u)) * change

    change = predict(first_order(w) - w.sigma * h(w) / h(u) * g(w) * change, w.t) - noise
    return first_order(end) - end.sigma * h(end) / h(w) * g(end) * change


def solve(predict: Callable[[Tensor, float], Tensor], x: Tensor, grid: Sequence[Level]) -> Tensor:
    """Steps of order 3, and lower ones at the end: 15 calls go as 3, 3, 3, 3, 2, 1."""
    calls = len(grid) - 1
    starts = list(range(0, calls, 3))
    if calls % 3 == 0:
        starts.append(calls - 1)

    for start, stop in pairwise([*starts, calls]):
        x = solver_step(predict, x, grid[start : stop + 1])
    return x


# ---- The critic, and in-sample planning ----


class Critic(nn.Module):
    """q(s, a) estimates (R - m) / v. `round` is the one whose targets it is fitted to, and 0 before the first."""

    def __init__(self, state_size: int, action_size: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.net = mlp(state_size + action_size, *hidden, 1)
        self.mean, self.std = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(1.0))
        self.round = nn.Buffer(torch.tensor(0))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.net(join(state, action))[..., 0]

    def standardise(self, returns: Tensor, floor: float) -> Tensor:
        """Sets m and v."""
        std, mean = torch.std_mean(returns, correction=0)
        self.mean.fill_(mean.item())
        self.std.fill_(max(std.item(), floor) if std > 1e-6 * mean.abs() else 0.1)
        return (returns - self.mean.item()) / self.std.item()

    def soft_value(self, q: Tensor, alpha: float) -> Tensor:
        """V = m + v Σ_j softmax_j(α q_j) q_j, in the reward's units. (N, M) -> (N,)"""
        return self.mean + self.std * ((alpha * q).softmax(-1) * q).sum(-1)


def planned_returns(reward: Tensor, end: Tensor, value: Tensor, gamma: float, recursion: str) -> Tensor:
    """R_n = max(r_n + γ R_{n+1}, V_n) within each episode: go on as the data did, or switch to something better.

    The paper's form is the first term alone. With V = -∞ both are the plain discounted returns.
    """
    backwards, later = [], 0.0
    for r, ends, v in zip(*(column.flip(0).tolist() for column in (reward, end, value)), strict=True):
        going_on = r if ends else r + gamma * later
        later = max(going_on, v)
        backwards.append(later if recursion == "code" else going_on)
    return torch.tensor(backwards[::-1], dtype=torch.float64)


# ---- Acting ----


def select(candidates: Tensor, q: Tensor, sharpness: float, picks: int) -> Tensor:
    """The mean of k candidates, drawn without replacement with P ∝ exp(sharpness · q). (..., M, A), (..., M)"""
    gumbel = -(-common.noise(torch.rand, q).log()).log()
    picked = (sharpness * q + gumbel).topk(min(picks, q.shape[-1])).indices
    return candidates.take_along_dim(picked[..., None], -2).mean(-2)


class SfBC(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args, self.device, self.grid = args, device, solver_grid(args.solver_calls, args.grid)
        self.picks = args.picks or (4 if is_locomotion(args.dataset) else 1)
        self.fitted = False  # until the critic is, there is nothing to choose by

        self.units = Units(observation_space, action_space)
        sizes = len(self.units.mean), len(self.units.low)
        self.behavior = {"small": SmallNoiseNet, "large": LargeNoiseNet}[args.network](*sizes, args.units)
        self.critic = Critic(*sizes, args.critic_units)
        self.first_critic = copy.deepcopy(self.critic.net)
        self.to(device)

        self.optimizers = {
            "behavior": torch.optim.Adam(self.behavior.parameters(), args.behavior_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.parameters(), args.critic_lr, fused=True),
        }
        self.behavior_loss = torch.compile(behavior_loss, disable=not args.compile)

    def propose(self, state: Tensor, count: int) -> Tensor:
        """Candidates from the behaviour model. (..., 1, S) -> (..., count, A)"""
        noise = common.noise(torch.randn, state.new_empty(*state.shape[:-2], count, len(self.units.low)))
        return solve(lambda x, t: self.behavior(x, state, state.new_full((1,), t)), noise, self.grid).clamp(-1, 1)

    def act(self, obs: Tensor) -> Tensor:
        """Flattened observations to actions, in the environment's units. (..., S) -> (..., A)"""
        state = self.units.standardise(obs)[..., None, :]
        candidates = self.propose(state, self.args.candidates if self.fitted else 1)
        return self.units.to_env(select(candidates, self.critic(state, candidates), self.args.sharpness, self.picks))

    def forward(self, obs: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What --export writes."""
        return self.act(as_vector(obs).to(memory.device)), memory

    # ---- One update ----

    def update_behavior(self, state: Tensor, action: Tensor) -> Tensors:
        return self.descend("behavior", self.behavior_loss(self.behavior, state, action))

    def update_critic(self, state: Tensor, action: Tensor, target: Tensor) -> Tensors:
        return self.descend("critic", F.mse_loss(self.critic(state, action), target))

    def descend(self, name: str, loss: Tensor) -> Tensors:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {f"losses/{name}": loss.detach()}


# ---- The loop ----


def count_updates(args: Args, rows: int) -> Args:
    """A stage whose length is the preset's makes EPOCHS passes over the data."""
    stages = [name for name in EPOCHS if args.scale_updates and getattr(args, name) == PAPER[name]]
    counts: dict[str, Any] = {name: math.ceil(EPOCHS[name] * rows / args.batch_size) for name in stages}
    return replace(args, **counts)


def behavior_updates(args: Args) -> int:
    return 0 if args.behavior else args.behavior_updates


def stage_after(step: int, args: Args) -> int:
    """Of the update that follows `step`: 0 for the behaviour model, and then the critic's round, 1 to K."""
    return min(max(0, 1 + (step - behavior_updates(args)) // args.critic_updates), args.rounds)


def learn(agent: SfBC, data: Transitions, env: common.Recorder, run: common.Run, args: Args) -> None:
    require(not (args.behavior and args.init), "Pass --behavior or --init, not both.")
    if args.behavior:
        load_behavior(agent, Path(args.behavior), data)
    elif args.standardise:
        agent.units.fit(data.obs)
    run.initialise(agent, args.init, Units, keep=[agent.units.low, agent.units.high])
    run.start(env, agent, None, [*data.files, Path(args.behavior)], data=data, **agent.optimizers)
    state, action = agent.units.standardise(data.obs.to(agent.device)), agent.units.from_env(data.action)
    if (beyond := agent.units.share_beyond(data.action)) > 0.05:
        common.say(f"{beyond:.0%} of the data's actions lie beyond the bounds, and are clipped. Check their units.")

    while run.step < run.budget:
        stage = stage_after(run.step, args)
        if stage and (stage != agent.critic.round or not len(data.target)):  # --init brings a round, but no targets
            begin_round(agent, data, state, run)

        rows = torch.randint(len(state), (args.batch_size,))
        if stage == 0:
            share = 1 - run.step / args.behavior_updates if args.anneal_lr else 1
            agent.optimizers["behavior"].param_groups[0]["lr"] = share * args.behavior_lr
            metrics = agent.update_behavior(state[rows], action[rows])
        else:
            metrics = agent.update_critic(state[rows], action[rows], data.target[rows].to(agent.device))
        run.step += 1

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics)

        stage_ends = stage_after(run.step, args) > stage
        if stage_ends and stage == 0:
            run.keep("behavior.pt")
        if args.env and (stage_ends or run.evaluation_due()):
            scores = common.validate(make_player(agent), args, make=make_env)
            run.log_evaluation(scores)
            if stage_ends:
                data.scores[f"round_{stage}_return_mean" if stage else "behavior_return_mean"] = scores["return_mean"]
        run.checkpoint()

    if agent.critic.round < args.rounds:
        common.say(f"The budget ended after {int(agent.critic.round)} of the critic's {args.rounds} rounds had begun.")


def begin_round(agent: SfBC, data: Transitions, state: Tensor, run: common.Run) -> None:
    """New targets from the last round's critic, and then a new critic."""
    args, critic = agent.args, agent.critic
    value = state_values(agent, state, run) if critic.round else torch.full_like(data.reward, -math.inf)
    returns = planned_returns(data.reward, data.end, value, args.gamma, args.recursion)
    data.target = critic.standardise(returns, args.min_return_std).float()
    run.log({"charts/target_mean": critic.mean, "charts/planned_share": (value >= returns).float().mean()})

    critic.round.fill_(stage_after(run.step, args))
    if args.reset_critic:
        critic.net.load_state_dict(agent.first_critic.state_dict())
        agent.optimizers["critic"].state.clear()


SHARD, CHUNK = 16_384, 256  # states per file of the cache, and per pass through a network


@torch.no_grad()
def state_values(agent: SfBC, state: Tensor, run: common.Run) -> Tensor:
    """V for every state of the data. Only one shard's candidates are in memory at a time."""
    values = []
    for shard in tqdm(state[:, None].split(SHARD), "Planning", leave=False, disable=None):
        candidates = cached_candidates(agent, shard, run.dir).to(agent.device)
        q = torch.cat(list(map(agent.critic, shard.split(CHUNK), candidates.split(CHUNK))))
        values.append(agent.critic.soft_value(q, agent.args.alpha).cpu())
        run.checkpoint()  # a rerun plans again from the first shard, and finds those that are done in the cache

    common.require_finite({"the planned value": torch.cat(values).sum()}, run.step)
    return torch.cat(values)


def cached_candidates(agent: SfBC, state: Tensor, folder: Path) -> Tensor:
    """A file's name is the hash of all that decides its contents, the noise included. (N, 1, S) -> (N, M, A)"""
    args = agent.args
    settings = (args.planning_candidates, args.solver_calls, args.grid, args.seed)
    key = fingerprint(state, *agent.behavior.state_dict().values(), text=repr(settings))
    paths = [place / "candidates" / f"{key}.pt" for place in (folder, Path(args.behavior or folder / "_").parent)]

    for path in filter(Path.exists, paths):
        with suppress(common.UserError):  # a damaged file is drawn again
            found = common.files.load(path)["candidates"]
            if found.shape == (len(state), args.planning_candidates, len(agent.units.low)):
                return found

    with common.own_random_state(int(key[:8], 16)):
        candidates = torch.cat([agent.propose(chunk, args.planning_candidates) for chunk in state.split(CHUNK)])
    common.files.save({"candidates": candidates}, paths[0])
    return candidates


def fingerprint(*tensors: Tensor, text: str = "") -> str:
    digest = hashlib.blake2b(text.encode(), digest_size=16)
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy(force=True).data)
    return digest.hexdigest()


def load_behavior(agent: SfBC, path: Path, data: Transitions) -> None:
    """The behaviour model, with the units that it was trained in."""
    own_folder = agent.args.run_dir and path.resolve().parent == Path(agent.args.run_dir).resolve()
    require(not own_folder, f"{path} lies in --run-dir, where this run would replace it. Choose another --run-dir.")
    saved = common.read_checkpoint(path, common.flags.script_of(agent.args).stem)
    stored, clipped = saved["args"], agent.units.share_beyond(data.action)
    if not stored["behavior"] and saved["step"] < stored["behavior_updates"]:
        common.say(f"{path} is unfinished: it had {saved['step']:,} of its {stored['behavior_updates']:,} updates.")

    sizes = f"--network {stored['network']} --units {stored['units']}"
    require(sizes == f"--network {agent.args.network} --units {agent.args.units}", f"{path} needs {sizes}.")
    common.load_weights(nn.ModuleDict({"behavior": agent.behavior, "units": agent.units}), path)
    fits = agent.units.share_beyond(data.action) <= clipped + 0.01
    require(fits, f"{path} was trained with narrower actions than this data's. Drop --behavior.")


def make_player(agent: SfBC) -> common.Player:
    agent.fitted = bool(agent.critic.round)
    return common.Player(lambda envs, state: (agent.act(envs.vectors(agent.device)), state), torch.zeros(0))


# ---- The data ----


class Transitions:
    """Episodes end to end, in the environment's units. A checkpoint holds the round's targets and the scores so far."""

    def __init__(self, episodes: Episodes) -> None:
        action = episodes.action.reshape(len(episodes.action), -1)
        columns = episodes.vectors(), action, episodes.reward, episodes.end
        self.obs, self.action, self.reward, self.end = map(torch.from_numpy, columns)
        self.name, self.files, self.target = episodes.name, episodes.files, torch.zeros(0)
        self.fingerprint = fingerprint(self.obs, self.action, self.reward, self.end)
        self.scores = {"data_return_mean": float(episodes.reward.sum() / episodes.end.sum())}
        self.scores["data_episodes"] = int(episodes.end.sum())
        common.say(f"Data: {episodes.summary()}")

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target, "scores": self.scores, "fingerprint": self.fingerprint}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        remedy = "Restore it, choose another --run-dir, or discard that run with --overwrite."
        require(
            saved["fingerprint"] in (None, self.fingerprint), f"{self.name} has changed since this run began.\n{remedy}"
        )
        self.target, self.scores = saved["target"], saved["scores"]


# ---- Observations and actions: between the environment's units and the networks' ----


class Units(nn.Module):
    """The networks see standardised states, and each action dimension scaled to [-1, 1]."""

    inherited = False

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        size, box = common.vector_size(observation_space), action_box(action_space)
        self.mean, self.std = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.low, self.high = (nn.Buffer(torch.tensor(bound).float().flatten()) for bound in (box.low, box.high))
        self.shape = box.shape

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.std <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = not constant.all()
        if self.inherited:
            own_size = self.mean.abs() + (self.mean == 0)
            self.std.copy_(torch.where(constant, own_size, self.std))

    def fit(self, obs: Tensor) -> None:
        std, mean = torch.std_mean(obs, 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-6 * mean.abs(), std, mean.abs().clamp(min=1)))  # a constant stays near 0

    def standardise(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) / self.std

    def to_env(self, action: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (action + 1) / 2).reshape(action.shape[:-1] + self.shape)

    def share_beyond(self, action: Tensor) -> float:
        return (action.clamp(self.low.cpu(), self.high.cpu()) != action).float().mean().item()

    def from_env(self, action: Tensor) -> Tensor:
        """Beyond a bound counts as at it."""
        return (2 * (action.to(self.low) - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)


def action_box(space: gym.Space) -> Box:
    space = common.action_box(space)
    largest = np.abs([space.low, space.high]).max().item()  # some spaces write float32's largest for infinity
    require(largest < 1e30, "The action space is unbounded. Give its Box finite bounds.")
    return space


# ---- The command line ----


def open_task(args: Args) -> tuple[common.Recorder, Transitions | None]:
    """The environment, closed again, for its spaces; and unless under --evaluate, the data."""
    if args.env:
        with make_env(args) as env:
            Units(env.observation_space, env.action_space)  # refuse its spaces before any download
            if args.evaluate:
                return env, None
            return env, Transitions(read_offline(args.dataset, env, args.obs_keys, args.join_entries))

    common.say("There is no environment, so the policy cannot be scored. Name one with --env.")
    if args.evaluate:
        units = common.read_checkpoint(Path(args.evaluate))["networks"]["units"]
        return common.Recorder(NoEnv(len(units["mean"]), units["low"], units["high"])), None
    episodes = read_offline(args.dataset, None, args.obs_keys, args.join_entries)
    return common.Recorder(NoEnv.around(episodes)), Transitions(episodes)


def train(args: Args) -> dict[str, float]:
    args = choose_env(common.resolve(args, paper=PAPER))
    common.check_rendering(args, make_env)

    with common.Run(args, args.total_timesteps, files=["behavior.pt"]) as run:
        env, data = open_task(args)
        run.args = args = count_updates(args, len(data.obs)) if data else args
        run.budget = args.total_timesteps or behavior_updates(args) + args.rounds * args.critic_updates

        agent = run.build(SfBC, env.observation_space, env.action_space, args)
        if data is None:
            run.load(agent, Path(args.evaluate or ""))
        else:
            learn(agent, data, env, run, args)

        if not run.result or args.render:
            scores = common.evaluate(make_player(agent), args, make_env) if args.env else {}
            run.finish(scores | (normalised(scores, args) if scores else {}) | (data.scores if data else {}))
        bounds = {"action_low": agent.units.low.tolist(), "action_high": agent.units.high.tolist()}
        plot = "" if args.env else "losses/critic"
        return common.conclude(run, env, make_player(agent), agent, bounds, make_env, plot)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
