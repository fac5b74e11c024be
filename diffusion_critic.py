"""SfBC: offline RL with no actor. A diffusion model proposes actions like the data's, and a critic picks among them.

    python diffusion_critic.py                               # a car with two good ways to go, in 1-3 minutes
    python diffusion_critic.py --dataset my_data.hdf5 --env my_module:MyEnv-v0
    python diffusion_critic.py --dataset hopper-medium-v2 --preset paper

Papers: Chen et al., Offline Reinforcement Learning via High-Fidelity Generative Behavior Modeling, ICLR 2023,
https://arxiv.org/abs/2209.14548; and for the sampler, Lu et al., DPM-Solver, https://arxiv.org/abs/2206.00927.
Departures from the first (docs/diffusion_critic.md has the reasons):
- States are standardised, and candidates clipped to the bounds.
- A return bootstraps at a time limit, where the authors' ends.
- Small networks and a short schedule. `--preset paper` has the authors'.

The file reads: diffusion, sampler, critic, acting, update, loop. Caching, the data and their normalisation follow.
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
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import common
from common import Count, Fraction, FromTask, NonNegative, Positive, Size, Whole, require
from folio_envs.data import (
    DataArgs,
    Episodes,
    NoEnv,
    choose_env,
    is_locomotion,
    make_env,
    normalised,
    read_offline,
    weighted,
)

Tensors = dict[str, Tensor]


@dataclass
class Args(DataArgs, common.RunArgs):
    """SfBC, from offline data. Rerun a command to resume its run."""

    env: str = ""  # Gymnasium id, to score in; by default the dataset's own, or with no dataset folio_envs:Car-v0
    total_timesteps: Whole = 0  # training budget, in updates; 0 is all stages, and more lengthens the last round
    preset: Literal["paper"] | None = None  # the authors' hyperparameters; other flags override them
    scale_updates: bool = True  # scale the preset's stage lengths, set for a million transitions, with the data
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    eval_every: Whole = 0  # updates between evaluations that choose best.pt, beside those at the end of each stage

    # The behaviour model
    behavior: str = ""  # load the behaviour model from this checkpoint, and train the critic alone
    behavior_updates: FromTask[Count] = 5000  # gradient steps of the behaviour model
    behavior_lr: Positive = 3e-3  # learning rate of the behaviour model
    anneal_lr: bool = True  # anneal that learning rate to 0 over its stage
    network: Literal["small", "large"] = "small"  # an MLP, or a U-Net of dense blocks
    units: FromTask[Size] = 64  # scales every layer's width in that network; the authors' is 256
    standardise: bool = True  # normalise each entry of the state by the data set's mean and standard deviation
    clip_states: bool = True  # to 10 of those deviations, or an entry that barely varied in the data could be huge

    # Sampling from it
    solver_calls: Count = 15  # D, DPM-Solver's network evaluations per action
    grid: Literal["time", "lambda"] = "time"  # space them evenly in t, or in the log signal-to-noise ratio

    # The critic
    rounds: FromTask[Count] = 2  # K, rounds of fitting the critic, with in-sample planning between them
    critic_updates: Count = 10_000  # gradient steps of the critic per round
    critic_lr: Positive = 1e-3  # learning rate of the critic
    critic_units: tuple[Size, ...] = (128, 128)  # widths of the critic's hidden layers
    batch_size: Count = 256  # transitions per update, for both networks
    reset_critic: bool = True  # start each round from the same initial weights, with a new optimiser
    gamma: FromTask[Fraction] = 0.99  # γ, the discount factor
    bootstrap: bool = True  # an episode that a time limit cut goes on in value; without this, it counts as terminated
    min_return_std: NonNegative = 0.0  # lower bound on v, the standard deviation by which targets are divided

    # In-sample planning
    planning_candidates: Count = 4  # M, actions sampled for each state of the data set
    alpha: NonNegative = 20.0  # α, the inverse temperature of the softmax over candidates in a state's value
    recursion: Literal["code", "paper"] = "code"  # take the maximum with V at the same time step, or at the next

    # Acting
    candidates: Count = 32  # actions sampled for each decision; 1 is the behaviour model alone
    sharpness: NonNegative = 100.0  # candidates are picked with probability ∝ exp(sharpness · q)
    picks: FromTask[Whole] = 0  # k, how many are picked and averaged; 0 is 4 for D4RL's locomotion tasks, else 1

    def fitted_defaults(self) -> dict[str, Any]:
        return common.as_trained(Path(self.behavior) if self.behavior else self.init, "units")


PAPER: dict[str, Any] = {
    "picks": 0,
    "network": "large", "units": 256, "standardise": False, "behavior_updates": 586_000, "behavior_lr": 1e-4,
    "anneal_lr": False, "critic_units": (256, 256), "critic_updates": 24_400, "batch_size": 4096,
    "min_return_std": 0.1, "planning_candidates": 16, "bootstrap": False, "rounds": 2, "gamma": 0.99,
}  # fmt: skip
EPOCHS = {"behavior_updates": 2400, "critic_updates": 100}  # the authors' passes over a million rows


def task_defaults(data: Transitions) -> dict[str, Any]:
    """A larger task needs a larger behaviour model, and more passes. A rare reward must be carried further."""
    defaults: dict[str, Any] = {}
    if data.obs.shape[1] + data.action.shape[1] > 4:
        defaults["behavior_updates"] = min(max(len(data.obs) * 3 // 10, 15_000), 60_000)
    if data.obs.shape[1] + data.action.shape[1] > 10:
        defaults["units"] = 128
    is_sparse = (data.reward == data.reward.min()).float().mean() > 0.9
    if data.obs.shape[1] + data.action.shape[1] > 10 and not is_sparse:
        defaults["picks"] = 4  # as the authors do for locomotion, where the mean removes the data's noise
    if is_sparse and len(data.obs) > 100 * data.end.sum():  # and episodes are long
        defaults |= {"rounds": 5, "gamma": 0.995}
    return defaults


# ---- The behaviour model: diffusion over actions ----


def noise_level(t: Tensor) -> tuple[Tensor, Tensor]:
    """α_t and σ_t of a_t = α_t a + σ_t z: the variance-preserving SDE, with β from 0.1 at t = 0 to 20 at t = 1."""
    log_alpha = -19.9 / 4 * t.square() - 0.05 * t
    return log_alpha.exp(), (-(2 * log_alpha).expm1()).sqrt()


def behavior_loss(behavior: nn.Module, state: Tensor, action: Tensor) -> Tensor:
    """The denoising loss E |ε(a_t, s, t) - z|², with t uniform and z standard normal."""
    t = torch.empty_like(action[:, :1]).uniform_(1e-5, 1)
    noise = torch.randn_like(action)
    alpha, sigma = noise_level(t)
    noisy = alpha * action + sigma * noise
    return (behavior(noisy, state, t) - noise).square().sum(-1).mean()


def mlp(*sizes: int) -> nn.Sequential:
    hidden: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        hidden += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(sizes[-2], sizes[-1]))


def join(*parts: Tensor) -> Tensor:
    """Side by side. One that is shared, such as a time or a state, is repeated along the leading axes."""
    leading = max(part.shape[:-1] for part in parts)  # (N, M) before (N, 1) before ()
    return torch.cat([part.expand(*leading, -1) for part in parts], -1)


class TimeCode(nn.Module):
    """Random Fourier features of the diffusion time."""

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
    """A residual block, with a context added between its two layers."""

    def __init__(self, inputs: int, outputs: int, context_size: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, outputs)
        self.second = nn.Linear(outputs, outputs)
        self.context = nn.Linear(context_size, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        hidden = F.silu(self.first(x)) + self.context(context)
        return F.silu(self.second(hidden)) + self.skip(x)


class LargeNoiseNet(nn.Module):
    """The same ε as a U-Net: the action passes down and up, and state and time enter every block."""

    def __init__(self, state_size: int, action_size: int, units: int) -> None:
        super().__init__()
        wide = 2 * units
        half = math.ceil(units / 2)
        self.time = TimeCode()
        self.embed = nn.Linear(state_size, 32)
        self.context = mlp(64, half, half)
        self.down = nn.ModuleList(Block(*pair, half) for pair in pairwise([action_size, wide, units, half]))
        self.middle = Block(half, half, half)
        self.up = nn.ModuleList([Block(2 * half, units, half), Block(wide, wide, half)])
        self.last = nn.Linear(2 * wide, action_size)

    def forward(self, noisy: Tensor, state: Tensor, t: Tensor) -> Tensor:
        context = F.silu(self.context(join(F.silu(self.embed(state)), self.time(t))))
        x = noisy
        skips = []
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
    t = torch.linspace(1, 1e-3, calls + 1, dtype=torch.float64, device="cpu")
    if spacing == "lambda":
        alpha, sigma = noise_level(torch.stack([t[0], t[-1]]))
        first, last = (alpha / sigma).log().tolist()
        lam = torch.linspace(first, last, calls + 1, dtype=torch.float64, device="cpu")
        c = 39.8 * F.softplus(-2 * lam)
        t = c / (19.9 * (0.1 + (0.01 + c).sqrt()))  # the inverse of λ(t)

    alpha, sigma = noise_level(t)
    levels = torch.stack([t, alpha, sigma, (alpha / sigma).log()], 1)
    return [Level(*level) for level in levels.tolist()]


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

    u = between[0]
    change = predict(first_order(u), u.t) - noise
    if len(between) == 1:
        return first_order(end) - end.sigma * math.expm1(h(end)) * h(end) / (2 * h(u)) * change

    w = between[1]
    x_w = first_order(w) - w.sigma * h(w) / h(u) * g(w) * change
    change = predict(x_w, w.t) - noise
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
        self.mean = nn.Buffer(torch.tensor(0.0))  # m
        self.std = nn.Buffer(torch.tensor(1.0))  # v
        self.round = nn.Buffer(torch.tensor(0))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.net(join(state, action))[..., 0]

    def standardise(self, returns: Tensor, floor: float) -> Tensor:
        """Sets m and v."""
        std, mean = torch.std_mean(returns, correction=0)
        varies = std > 1e-6 * mean.abs()
        self.mean.fill_(mean.item())
        self.std.fill_(max(std.item(), floor) if varies else 0.1)
        return (returns - self.mean.item()) / self.std.item()

    def soft_value(self, q: Tensor, alpha: float) -> Tensor:
        """V = m + v Σ_j softmax_j(α q_j) q_j, in the reward's units. (N, M) -> (N,)"""
        return self.mean + self.std * ((alpha * q).softmax(-1) * q).sum(-1)


def planned_returns(reward: Tensor, end: Tensor, value: Tensor, gamma: float, recursion: str) -> Tensor:
    """R_n = max(r_n + γ R_{n+1}, V_n) within each episode: go on as the data did, or switch to something better.

    The paper's form is the first term alone. With V = -∞ both are the plain discounted returns.
    """
    rows = zip(reward.flip(0).tolist(), end.flip(0).tolist(), value.flip(0).tolist(), strict=True)
    backwards = []
    later = 0.0  # R_{n+1}
    for r, ends, v in rows:
        going_on = r if ends else r + gamma * later
        later = max(going_on, v)
        backwards.append(later if recursion == "code" else going_on)
    return torch.tensor(backwards[::-1], dtype=torch.float64)


def with_tails(reward: Tensor, end: Tensor, terminal: Tensor, value: Tensor, gamma: float) -> Tensor:
    """Adds γ V to the reward at each truncation, where the last state's V stands in for that of the next.

    With no critic yet, the episode is taken to go on earning what it did in its last 1 / (1 - γ) steps.
    """
    tailed = reward.clone()
    recent = round(1 / (1 - gamma))
    stops = (end.nonzero()[:, 0] + 1).tolist()
    for start, stop in pairwise([0, *stops]):
        last = stop - 1
        if not terminal[last]:
            steady = reward[max(start, stop - recent) : stop].mean() / (1 - gamma)
            tailed[last] += gamma * (value[last] if value[last].isfinite() else steady)
    return tailed


# ---- Acting ----


def select(candidates: Tensor, q: Tensor, sharpness: float, picks: int) -> Tensor:
    """The mean of k candidates, drawn without replacement with P ∝ exp(sharpness · q). (..., M, A), (..., M)"""
    gumbel = -(-common.noise(torch.rand, q).log()).log()
    picked = (sharpness * q + gumbel).topk(min(picks, q.shape[-1])).indices
    return candidates.take_along_dim(picked[..., None], -2).mean(-2)


class SfBC(nn.Module):
    """`act` works in the environment's units. The updates take states and actions that `units` has normalised."""

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.grid = solver_grid(args.solver_calls, args.grid)
        default_picks = 4 if is_locomotion(args.dataset) else 1
        self.picks = args.picks or default_picks

        self.units = Units(observation_space, action_space, clips=args.standardise and args.clip_states)
        state_size = len(self.units.mean)
        action_size = self.units.size
        noise_net = SmallNoiseNet if args.network == "small" else LargeNoiseNet
        self.behavior = noise_net(state_size, action_size, args.units)
        self.critic = Critic(state_size, action_size, args.critic_units)
        self.first_critic = copy.deepcopy(self.critic.net)  # the weights from which each round starts
        self.to(device)

        self.optimizers = {
            "behavior": torch.optim.Adam(self.behavior.parameters(), args.behavior_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.parameters(), args.critic_lr, fused=True),
        }
        self.behavior_loss = torch.compile(behavior_loss, disable=not args.compile)
        optimizers = self.optimizers.values()
        self.update_behavior = common.cuda_graph(self.update_behavior, args, device, optimizers)  # type: ignore
        self.update_critic = common.cuda_graph(self.update_critic, args, device, optimizers)  # type: ignore

    def propose(self, state: Tensor, count: int) -> Tensor:
        """Candidates from the behaviour model. (..., 1, S) -> (..., count, A)"""

        def predict(noisy: Tensor, t: float) -> Tensor:
            return self.behavior(noisy, state, state.new_full((1,), t))

        noise = common.noise(torch.randn, state.new_empty(*state.shape[:-2], count, self.units.size))
        return solve(predict, noise, self.grid).clamp(-1, 1)

    def candidate_count(self) -> int:
        """Before the critic's first round there is nothing to choose by, so the behaviour model acts alone."""
        return self.args.candidates if self.critic.round else 1

    @torch.no_grad()
    def act(self, obs: Tensor, count: int | None = None) -> Tensor:
        """Flattened observations to actions, each chosen among `count` candidates. (..., S) -> (..., A)"""
        state = self.units.standardise(obs)[..., None, :]
        candidates = self.propose(state, count or self.candidate_count())
        q = self.critic(state, candidates)
        return self.units.to_env(select(candidates, q, self.args.sharpness, self.picks))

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

    def new_critic(self, number: int, returns: Tensor) -> Tensor:
        """Prepare the critic for round `number`, in which it is fitted to these returns. Gives its targets. (N,)"""
        self.critic.round.fill_(number)
        if self.args.reset_critic:
            self.critic.net.load_state_dict(self.first_critic.state_dict())
            self.optimizers["critic"].state.clear()
        return self.critic.standardise(returns, self.args.min_return_std).float()


# ---- The loop: the behaviour model's stage, and then the critic's rounds ----


def behavior_updates(args: Args) -> int:
    return 0 if args.behavior else args.behavior_updates


def stage_after(step: int, args: Args) -> int:
    """Of the update that follows `step`: 0 for the behaviour model, and then the critic's round, 1 to K."""
    critic_steps = step - behavior_updates(args)
    if critic_steps < 0:
        return 0
    return min(1 + critic_steps // args.critic_updates, args.rounds)


def stage_ending_at(step: int, args: Args) -> str | None:
    """Its name, if that update is a stage's last and another stage follows."""
    stage = stage_after(step - 1, args)
    if stage == stage_after(step, args):
        return None
    return "behavior" if stage == 0 else f"round_{stage}"


def learn(agent: SfBC, data: Transitions, run: common.Run, args: Args) -> None:
    state = agent.units.standardise(data.obs.to(agent.device))
    action = agent.units.from_flat(data.action)

    while run.step < run.budget:
        stage = stage_after(run.step, args)
        has_targets = stage == agent.critic.round and len(data.target) > 0  # --init brings a round, but no targets
        if stage > 0 and not has_targets:
            if stage > stage_after(run.step - 1, args):
                begin_round(agent, data, state, run)
            else:
                resume_round(agent, data, state, run)

        rows = data.pool[torch.randint(len(data.pool), (args.batch_size,))]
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
        if stage_ending_at(run.step, args) == "behavior":
            run.keep("behavior.pt")
        if args.env:
            evaluate_if_due(agent, data, run, args)
        run.checkpoint()

    rounds_begun = stage_after(run.step - 1, args)
    if rounds_begun < args.rounds:
        common.say(f"The budget ended after {rounds_begun} of the critic's {args.rounds} rounds had begun.")


def returns_of(data: Transitions, value: Tensor, args: Args) -> Tensor:
    reward = data.reward
    if args.bootstrap and args.gamma < 1:  # an undiscounted return is finite only because the episode is
        reward = with_tails(reward, data.end, data.terminal, value, args.gamma)
    return planned_returns(reward, data.end, value, args.gamma, args.recursion)


def begin_round(agent: SfBC, data: Transitions, state: Tensor, run: common.Run) -> None:
    """New targets from the last round's critic, and then a new critic."""
    args = agent.args
    value = torch.full_like(data.reward, -math.inf)  # with no critic yet, the returns are the Monte Carlo ones
    if agent.critic.round:
        value = state_values(agent, state, run)
    returns = returns_of(data, value, args)
    data.target = agent.new_critic(stage_after(run.step, args), returns)
    run.log({"charts/target_mean": agent.critic.mean, "charts/planned_share": (value >= returns).float().mean()})


def resume_round(agent: SfBC, data: Transitions, state: Tensor, run: common.Run) -> None:
    """Targets for rows that changed in mid-round. The critic keeps m and v, and stands in for the last round's."""
    critic = agent.critic
    value = state_values(agent, state, run) if critic.round > 1 else torch.full_like(data.reward, -math.inf)
    returns = returns_of(data, value, agent.args)
    data.target = ((returns - critic.mean.item()) / critic.std.item()).float()


def evaluate_if_due(agent: SfBC, data: Transitions, run: common.Run, args: Args) -> None:
    """A stage's score is reported, so it is on the final evaluation's episodes. best.pt is chosen on others."""
    ended = stage_ending_at(run.step, args)
    if ended:
        scores = common.evaluate(make_player(agent), replace(args, render=False), make_env)
        data.scores[f"{ended}_return_mean"] = scores["return_mean"]
    if ended or run.step == run.budget or run.evaluation_due():
        run.log_evaluation(common.validate(make_player(agent), args, make=make_env))


def make_player(agent: SfBC) -> common.Player:
    def act(envs: common.Batch, memory: Tensor) -> tuple[Tensor, Tensor]:
        return agent.act(envs.vectors(agent.device)), memory

    return common.Player(act, torch.zeros(0))


class Policy(nn.Module):
    """What --export writes. It has no memory."""

    def __init__(self, agent: SfBC) -> None:
        super().__init__()
        self.agent = agent
        self.count = agent.candidate_count()  # an exported program cannot branch on the critic's round

    def forward(self, obs: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.agent.act(common.flat(obs), self.count), memory


# ---- Values for the whole data set, from cached candidates ----

SHARD = 16_384  # states per file of the cache
CHUNK = 256  # states per pass through a network


@torch.no_grad()
def state_values(agent: SfBC, state: Tensor, run: common.Run) -> Tensor:
    """V for every state of the data. Only one shard's candidates are in memory at a time."""
    values = []
    for shard in tqdm(state[:, None].split(SHARD), "Planning", leave=False, disable=None):
        candidates = cached_candidates(agent, shard, run).to(agent.device)
        chunks = zip(shard.split(CHUNK), candidates.split(CHUNK), strict=True)
        q = torch.cat([agent.critic(states, actions) for states, actions in chunks])
        values.append(agent.critic.soft_value(q, agent.args.alpha).cpu())
        run.checkpoint()  # a rerun plans again from the first shard, and finds those that are done in the cache

    value = torch.cat(values)
    common.require_finite({"the planned value": value.sum()}, run.step)
    return value


def cached_candidates(agent: SfBC, state: Tensor, run: common.Run) -> Tensor:
    """A file's name is the hash of all that decides its contents, the noise included. (N, 1, S) -> (N, M, A)"""
    args = agent.args
    settings = (args.planning_candidates, args.solver_calls, args.grid, args.seed)
    key = fingerprint(state, *agent.behavior.state_dict().values(), text=repr(settings))
    name = f"candidates/{key}.pt"

    folders = [run.dir]
    if args.behavior:
        folders.append(Path(args.behavior).parent)
    for folder in folders:
        with suppress(common.UserError):  # a file that is missing or damaged is drawn anew
            found = common.files.load(folder / name)["candidates"]
            if found.shape == (len(state), args.planning_candidates, agent.units.size):
                return found

    with common.own_random_state(int(key[:8], 16)):
        candidates = torch.cat([agent.propose(chunk, args.planning_candidates) for chunk in state.split(CHUNK)])
    common.files.save({"candidates": candidates}, run.file(name))
    return candidates


def fingerprint(*tensors: Tensor, text: str = "") -> str:
    digest = hashlib.blake2b(text.encode(), digest_size=16)
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy(force=True).data)
    return digest.hexdigest()


# ---- The data ----


class Transitions:
    """Episodes end to end, in the environment's units. A checkpoint holds the round's targets and the scores so far."""

    def __init__(self, episodes: Episodes, weights: Sequence[float] = ()) -> None:
        self.obs = torch.from_numpy(episodes.vectors())  # (N, S)
        self.action = torch.from_numpy(episodes.action.reshape(len(self.obs), -1))  # (N, A)
        self.reward = torch.from_numpy(episodes.reward)
        self.end = torch.from_numpy(episodes.end)  # true in each episode's last row
        self.terminal = torch.from_numpy(episodes.terminal)
        self.target = torch.zeros(0)  # (N,), once a round has begun
        self.pool = weighted(episodes.origins(), weights)  # the rows that batches are drawn from

        self.name = episodes.name
        self.files = episodes.files
        self.labels = episodes.labels()
        self.fingerprint = fingerprint(self.obs, self.action, self.reward, self.end)
        count = int(episodes.end.sum())
        self.scores = {"data_return_mean": float(episodes.reward.sum() / count), "data_episodes": count}
        common.say(f"Data: {episodes.summary()}")

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target, "scores": self.scores, "fingerprint": self.fingerprint}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Where a checkpoint has no fingerprint, only the number of its targets can show that the data differ."""
        if self.files and saved["fingerprint"] not in (None, self.fingerprint):  # `Run` has checked the files
            common.say(f"{self.name} now gives other rows, so any targets are computed anew.")
            self.scores = saved["scores"] | self.scores
            return

        unchanged = saved["fingerprint"] in (None, self.fingerprint) and len(saved["target"]) in (0, len(self.obs))
        remedy = "Restore it, choose another --run-dir, or discard that run with --overwrite."
        require(unchanged, f"{self.name} has changed since this run began.\n{remedy}")
        self.target = saved["target"]
        self.scores = saved["scores"]


class Units(common.BoxActions):
    """The networks see standardised states, and each action dimension scaled to [-1, 1]."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, clips: bool = False) -> None:
        state_size = common.vector_size(observation_space)
        super().__init__(common.action_box(action_space))
        self.clips = clips
        self.mean = nn.Buffer(torch.zeros(state_size))
        self.std = nn.Buffer(torch.ones(state_size))
        # A checkpoint holds the bounds too, since with no environment they are the range of the data's actions.
        self.low = nn.Buffer(self.low, persistent=True)
        self.high = nn.Buffer(self.high, persistent=True)

    def fit(self, obs: Tensor) -> None:
        std, mean = torch.std_mean(obs, 0, correction=0)
        varies = std > 1e-6 * mean.abs()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(varies, std, mean.abs().clamp(min=1)))  # a constant stays near 0

    def inherit(self) -> None:
        """The statistics came with --init. An entry that was constant there may vary here, so its unit is its size."""
        constant = self.std <= 2e-6 * self.mean.abs() + 2e-12
        if not constant.all():
            own_size = torch.where(self.mean == 0, 1, self.mean.abs())
            self.std.copy_(torch.where(constant, own_size, self.std))

    def standardise(self, obs: Tensor) -> Tensor:
        state = (obs - self.mean) / self.std
        return state.clamp(-10, 10) if self.clips else state

    def share_beyond(self, action: Tensor) -> float:
        """The fraction of these numbers that `from_flat` clips."""
        beyond = (action < self.low.cpu()) | (action > self.high.cpu())
        return beyond.float().mean().item()


# ---- The command line ----


def open_task(args: Args) -> tuple[common.Recorder, Transitions | None]:
    """The environment, closed again, for its spaces; and unless under --evaluate, the data."""
    if args.env:
        with make_env(args) as env:
            Units(env.observation_space, env.action_space)  # refuse its spaces before any download
            if args.evaluate:
                return env, None
            return env, Transitions(read_offline(args, env), args.dataset_weights)

    common.say("There is no environment, so the policy cannot be scored. Name one with --env.")
    if args.evaluate:
        units = common.read_checkpoint(args.evaluate)["networks"]["units"]
        return common.Recorder(NoEnv(len(units["mean"]), units["low"], units["high"])), None
    episodes = read_offline(args, None)
    return common.Recorder(NoEnv.around(episodes)), Transitions(episodes, args.dataset_weights)


def count_updates(args: Args, rows: int) -> Args:
    """A stage whose length is the preset's makes EPOCHS passes over the data."""
    counts: dict[str, Any] = {}
    for name, epochs in EPOCHS.items():
        if args.scale_updates and getattr(args, name) == PAPER[name]:
            counts[name] = math.ceil(epochs * rows / args.batch_size)
    return replace(args, **counts)


def load_behavior(agent: SfBC, path: Path, data: Transitions) -> None:
    """The behaviour model, with the units that it was trained in."""
    args = agent.args
    in_run_dir = args.run_dir and path.resolve().parent == args.run_dir.resolve()
    require(not in_run_dir, f"{path} lies in --run-dir, where this run would replace it. Choose another --run-dir.")

    saved = common.read_checkpoint(path, common.flags.script_of(args).stem)
    stored = saved["args"]
    if not stored["behavior"] and saved["step"] < stored["behavior_updates"]:
        common.say(f"{path} is unfinished: it had {saved['step']:,} of its {stored['behavior_updates']:,} updates.")
    same_sizes = (stored["network"], stored["units"]) == (args.network, args.units)
    require(same_sizes, f"{path} needs --network {stored['network']} --units {stored['units']}.")

    clipped_before = agent.units.share_beyond(data.action)
    common.load_weights(nn.ModuleDict({"behavior": agent.behavior, "units": agent.units}), path)
    fits = agent.units.share_beyond(data.action) <= clipped_before + 0.01
    require(fits, f"{path} was trained with narrower actions than this data's. Drop --behavior.")


def start(agent: SfBC, data: Transitions, env: common.Recorder, run: common.Run, args: Args) -> None:
    """The statistics are the data's, unless --behavior, --init or the run's own checkpoint replaces them."""
    if args.standardise:
        agent.units.fit(data.obs)
    sources = list(data.files)
    if args.behavior:
        load_behavior(agent, Path(args.behavior), data)
        sources.append(Path(args.behavior))
    run.initialise(agent, args.init, statistics=Units, keep=[agent.units.low, agent.units.high])
    run.recording = data.labels
    run.start(env, agent, None, sources, data=data, **agent.optimizers)


def final_scores(agent: SfBC, data: Transitions | None, step: int, args: Args) -> dict[str, float]:
    """The policy's; and after training, those of the data and the stages."""
    scores: dict[str, float] = {}
    if args.env:
        scores = common.evaluate(make_player(agent), args, make_env)
        scores |= normalised(scores, args)
    if data is None:
        return scores

    ended = stage_ending_at(step, args)
    if ended and args.env:  # that stage's policy is the final one, and has one score even if the environment is noisy
        data.scores[f"{ended}_return_mean"] = scores["return_mean"]
    return scores | data.scores


def train(args: Args) -> dict[str, float]:
    args = choose_env(common.resolve(args, paper=PAPER))
    require(not (args.behavior and args.init), "Pass --behavior or --init, not both.")
    common.check_rendering(args, make_env)

    with common.Run(args, args.total_timesteps, files=["behavior.pt", "candidates/*.pt"]) as run:
        env, data = open_task(args)
        if data is not None:
            run.choose(task_defaults(data))
            args = count_updates(args, len(data.obs))
            run.args = args
        all_stages = behavior_updates(args) + args.rounds * args.critic_updates
        run.budget = args.total_timesteps or all_stages

        agent = run.build(SfBC, env.observation_space, env.action_space, args)
        if args.evaluate:
            run.load(agent, args.evaluate)
        elif data is not None:
            start(agent, data, env, run, args)
            learn(agent, data, run, args)

        if not run.result or args.render:
            run.finish(final_scores(agent, data, run.step, args))
        bounds = {"action_low": agent.units.low.tolist(), "action_high": agent.units.high.tolist()}
        plot = "" if args.env else "losses/critic"
        data_return = run.result.get("data_return_mean")
        return common.conclude(run, env, make_player(agent), Policy(agent), bounds, make_env, plot, data_return)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
