"""TD-MPC2: learn a latent model with no decoder, plan a few steps in it, and let a Q-function value the rest.

    python tdmpc2.py    # Pendulum, on a laptop's CPU

Paper: Hansen, Su and Wang, TD-MPC2: Scalable, Robust World Models for Continuous Control, ICLR 2024,
https://arxiv.org/abs/2310.16828. Departures from it (docs/tdmpc2.md has the reasons, and the flags that undo them):
- Small networks, a small search, and normalised observations and rewards. The presets have none of these.
- The termination head starts by itself at the first termination, and the planner uses its probability.
- After a long run, the evaluated and exported planner leaves the policy's plan only for a clear gain.
- A window may pass its episode's end, where it is masked, so that the shortest episode is used too.

The file reads: world model, update, planner, encoders, replay buffer, loop.
Shapes: H horizon, B windows or environments, N candidates, K elites, Z latent, A action. `sg` is stop-gradient.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, FromTask, Layers, NonNegative, Positive, Size, Whole, noise, require

Tensors = dict[str, Tensor]
PULL_FROM = 30_000  # time steps, before which the policy may be too poor for the planner to follow


@dataclass
class Args(common.RunArgs):
    """TD-MPC2. Rerun a command to resume its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 4500  # training budget, in environment steps
    preset: Literal["paper", "1M", "5M"] | None = None  # the authors' settings (paper is 5M); other flags override it
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it
    eval_every: FromTask[Whole] = 10_000  # steps between evaluations during training, which choose best.pt; 0 is none

    # Observations and actions
    action_repeat: FromTask[Count] = 1  # environment steps per decision
    action_low: tuple[float, ...] = ()  # narrower lower bounds, one per action dimension
    action_high: tuple[float, ...] = ()  # narrower upper bounds; equal bounds fix a dimension
    pixels: bool = False  # learn from rendered frames instead of the observation
    image_frames: Size = 3  # frame stacking: the encoder sees this many of an image's latest frames
    scale_by_bounds: bool = True  # an image's scale is that of its declared bounds; without this, 0 to 255
    normalize: bool = True  # standardise observations, and divide rewards by their root mean square

    # Replay buffer
    prefill: Whole | None = 2400  # random steps, by default at most 3/5 of the budget; None is from the time limit
    update_every: FromTask[Positive | None] = None  # environment steps per gradient update; None is one a decision
    buffer_size: Count = 200_000  # capacity of the replay buffer, in time steps
    batch_size: FromTask[Count] = 64  # B, sequences (windows) per batch
    whole_windows: bool = False  # as the authors: draw a finished episode, then a window that lies inside it

    # Network sizes
    latent_size: Size = 64  # Z, size of the latent state
    simnorm_size: Size = 8  # entries of the latent that share a softmax
    units: FromTask[Size] = 64  # width of the hidden layers, except the encoder's
    encoder_units: FromTask[Size] = 64  # width of the encoder's hidden layers
    encoder_layers: Layers = 1  # hidden layers of the encoder
    cnn_depth: Size = 16  # channels of each convolution but the last, which has Z / 16
    num_q: Size = 2  # Q-functions (heads) in the ensemble
    dropout: Discount = 0.0  # dropout rate in the first layer of each Q head
    bins: Size = 101  # bins of the two-hot reward and value predictions
    bin_range: tuple[float, float] = (-10.0, 10.0)  # the first and last bin, in symlog space
    log_std_range: tuple[float, float] = (-10.0, 2.0)  # bounds of the policy's log standard deviation

    # Learning
    horizon: Count = 3  # H, decisions in a window and in a plan
    discount_denom: Positive = 5.0  # γ = 1 - this / the decisions in a time limit, of 500 if none is declared
    discount_range: tuple[float, float] = (0.95, 0.99)  # bounds of γ; equal bounds fix it
    rho: Fraction = 0.5  # ρ: the loss at step t of a window is weighted by ρ^t
    consistency_scale: NonNegative = 20.0  # weight of the latent consistency loss, a squared error
    reward_scale: NonNegative = 0.1  # weight of the reward's cross-entropy
    value_scale: NonNegative = 0.1  # weight of the Q-function's cross-entropy
    termination_scale: NonNegative = 1.0  # weight of the termination head's cross-entropy
    entropy_bonus: NonNegative = 1e-4  # β, weight of the policy's entropy bonus
    lr: FromTask[Positive] = 1e-3  # learning rate of the world model and the policy
    encoder_lr_scale: Positive = 0.3  # the encoder's learning rate, as a multiple of --lr
    max_grad_norm: Positive = 20.0  # maximum norm for gradient clipping
    tau: FromTask[Fraction] = 0.04  # rate of Polyak averaging, for the target heads and the scale of Q

    # Planning
    mpc: bool = True  # act by model-predictive control; without it, act and export with the policy network alone
    candidates: FromTask[Count] = 64  # N, action sequences scored in each MPPI iteration
    policy_candidates: FromTask[Whole] = 8  # how many of the candidates the policy proposes
    elites: FromTask[Count] = 8  # K, the best candidates, to which the sampling distribution is refitted
    iterations: Count = 3  # MPPI iterations per decision; 2 more with 20 or more action dimensions
    temperature: NonNegative = 0.5  # an elite's weight is proportional to exp(this · its value)
    std_range: tuple[float, float] = (0.05, 2.0)  # bounds of the planner's σ, which starts at the upper one
    policy_pull: NonNegative = 0.1  # κ: where episodes terminate, late greedy plans pay κ S for straying from π's
    hard_termination: bool = False  # as the authors: a plan ends where termination is likelier than not

    def check(self) -> None:
        require(self.latent_size % self.simnorm_size == 0, "--latent-size must be a multiple of --simnorm-size.")
        require(min(self.num_q, self.bins) >= 2, "--num-q and --bins must be at least 2.")
        require(self.elites <= self.candidates, "--elites must be at most --candidates.")
        require(self.policy_candidates <= self.candidates, "--policy-candidates must be at most --candidates.")
        require(-80 <= self.bin_range[0] < self.bin_range[1] <= 80, "--bin-range must rise, between -80 and 80.")
        require(0 <= self.discount_range[0] <= self.discount_range[1] <= 1, "--discount-range must rise, from 0 to 1.")
        require(0 <= self.std_range[0] <= self.std_range[1] < math.inf, "--std-range must rise, and not be negative.")

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(self.action_repeat, pixels=self.pixels)

    def fitted_defaults(self) -> dict[str, Any]:
        inherited = common.as_trained(self.init, "scale_by_bounds", "units", "encoder_units", "action_repeat")
        defaults = common.protocol_defaults(self) | inherited

        prefill = self.prefill
        if prefill is None:
            with common.make_env(self) as env:
                prefill = authors_prefill(time_limit_of(env), self)
        longest_prefill = self.total_timesteps * 3 // 5
        if prefill > longest_prefill:
            defaults["prefill"] = longest_prefill
        return defaults


PAPER: dict[str, Any] = {
    "action_repeat": 2, "normalize": False, "prefill": None, "buffer_size": 1_000_000, "batch_size": 256,
    "latent_size": 512, "units": 512, "encoder_units": 256, "cnn_depth": 32, "num_q": 5, "dropout": 0.01,
    "discount_range": (0.95, 0.995), "lr": 3e-4, "tau": 0.01,
    "candidates": 512, "policy_candidates": 24, "elites": 64, "iterations": 6, "total_timesteps": 100_000,
    "update_every": None, "policy_pull": 0.0,
}  # fmt: skip
PRESETS = {"paper": PAPER, "5M": PAPER, "1M": PAPER | {"latent_size": 128, "units": 384, "cnn_depth": 8, "num_q": 2}}


LARGER: dict[str, Any] = {
    "units": 128, "encoder_units": 128, "batch_size": 128, "lr": 5e-4, "tau": 0.01,
    "candidates": 128, "policy_candidates": 16, "elites": 16,
}  # fmt: skip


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
    """The budget grows with an episode's length and with the sizes of the spaces. So do the model and the search."""
    episode = env.time_limit or 1000  # decisions
    size = common.count_numbers(env.observation_space) + common.count_numbers(env.action_space)
    repeat = min(action_repeat_for(env, args), 2) * args.action_repeat  # the critic sees far, so 2 is enough
    budget = min(max(4 * episode * size, 4500), 50_000) * repeat
    defaults: dict[str, Any] = {
        "total_timesteps": budget,
        "eval_every": max(10_000, budget // 4),
        "action_repeat": repeat,
    }
    if size > 8:
        defaults |= LARGER | {"update_every": 2.0 * repeat}
    return defaults


def time_limit_of(env: gym.Env) -> int | None:
    """In environment steps, if the environment declares one."""
    return env.spec.max_episode_steps if env.spec else None


def episode_decisions(time_limit: int | None, args: Args) -> int:
    return math.ceil(time_limit / args.action_repeat) if time_limit else 500


def discount(time_limit: int | None, args: Args) -> float:
    """γ = 1 - 5 / T for episodes of T decisions, within --discount-range."""
    low, high = args.discount_range
    gamma = 1 - args.discount_denom / episode_decisions(time_limit, args)
    return min(max(gamma, low), high)


def authors_prefill(time_limit: int | None, args: Args) -> int:
    """In environment steps: five episodes, and at least 1,000 decisions."""
    return max(1000, 5 * episode_decisions(time_limit, args)) * args.action_repeat


# ---- The world model ----


class Mish(nn.Module):
    """x tanh(softplus(x))"""

    def forward(self, x: Tensor) -> Tensor:
        return MishOnCPU.apply(x) if x.is_cpu else F.mish(x)


class MishOnCPU(torch.autograd.Function):
    """A quarter of the time of torch's, whose exp, log and tanh are slow there. It needs one sigmoid, s.

    With n = s (2 - s), the gate g = tanh(softplus(x)) is n / (2 - n), and the slope is g + x s (1 - g²).
    """

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        s = x.sigmoid()
        n = torch.addcmul(s + s, s, s, value=-1)
        gate = n / (2 - n)
        context.save_for_backward(x, s, gate)
        return x * gate

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        x, s, gate = context.saved_tensors
        slope = torch.ops.aten.tanh_backward(x * s, gate).add_(gate)  # tanh_backward(a, g) is a (1 - g²)
        return slope.mul_(gradient)


def mlp(sizes: list[int], dropout: float = 0, norm_output: bool = False) -> nn.Sequential:
    """Linear layers with LayerNorm and Mish between them. Only the first has dropout."""
    net = nn.Sequential(nn.Linear(sizes[0], sizes[1]), nn.Dropout(dropout) if dropout else nn.Identity())
    for inputs, outputs in pairwise(sizes[1:]):
        net.extend([nn.LayerNorm(inputs), Mish(), nn.Linear(inputs, outputs)])
    if norm_output:
        net.append(nn.LayerNorm(sizes[-1]))

    for layer in net:
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
    return net


def simnorm(x: Tensor, size: int) -> Tensor:
    """A softmax over each group of `size` entries, which keeps the latent bounded and sparse."""
    groups = x.float().unflatten(-1, (-1, size))
    return groups.mT.softmax(-2).mT.flatten(-2)  # transposed, as a softmax over a short last axis is slow


def two_hot_loss(logits: Tensor, y: Tensor, bins: Tensor) -> Tensor:
    """The cross-entropy with a target that shares symlog(y) = sign(y) log(1 + |y|) between its two nearest bins."""
    symlog = (y.sign() * y.abs().log1p()).clamp(bins[0], bins[-1])
    distance = (symlog[..., None] - bins).abs() * ((len(bins) - 1) / (bins[-1] - bins[0]))
    return -((1 - distance).relu() * logits.float().log_softmax(-1)).sum(-1)


def decode(logits: Tensor, bins: Tensor) -> Tensor:
    symlog = (logits.float().softmax(-1) * bins).sum(-1)
    return symlog.sign() * symlog.abs().expm1()


class WorldModel(nn.Module):
    """The encoder h(o), dynamics d(z, a), reward R(z, a), termination E(z), policy π(z) and heads Q_i(z, a)."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, gamma: float, args: Args) -> None:
        super().__init__()
        self.args = args
        self.gamma = gamma
        self.actions = common.BoxActions(common.action_box(action_space), args.action_low, args.action_high)
        self.action_size = self.actions.size

        from_z = [args.latent_size, args.units, args.units]
        from_za = [args.latent_size + self.action_size, args.units, args.units]
        self.encoder = Encoder(observation_space, args)
        self.dynamics = mlp([*from_za, args.latent_size], norm_output=True)
        self.reward = mlp([*from_za, args.bins])
        self.termination = mlp([*from_z, 1])
        self.policy = mlp([*from_z, 2 * self.action_size])
        self.q: Any = nn.ModuleList(mlp([*from_za, args.bins], args.dropout) for _ in range(args.num_q))
        for head in [*self.q, self.reward]:
            nn.init.zeros_(head[-1].get_parameter("weight"))
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)

        self.bins = nn.Buffer(torch.linspace(*args.bin_range, args.bins), persistent=False)
        self.q_scale = nn.Buffer(torch.tensor(1.0))  # S
        self.reward_moments = Moments(())
        self.episodic = False  # whether an episode has terminated; until then E is neither trained nor run

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.episodic)

    def set_extra_state(self, state: Tensor) -> None:
        self.episodic = bool(state)

    def track(self, row: Tensors) -> None:
        """Add a time step to the running statistics. Rewards of 0 are left out, so that a sparse one keeps its size."""
        self.episodic |= bool(row["terminal"])
        for name, moments in zip(self.encoder.example, self.encoder.moments, strict=True):
            moments.track(row[name])
        if row["reward"]:
            self.reward_moments.track(row["reward"])

    def next(self, z: Tensor, action: Tensor) -> Tensor:
        return simnorm(self.dynamics(torch.cat([z, action], -1)), self.args.simnorm_size)

    def pi(self, z: Tensor, sample: bool = True) -> tuple[Tensor, Tensor]:
        """a = tanh(μ + σ ε), and its entropy as the authors scale it: -A log N(μ + σ ε; μ, σ²)."""
        mean, raw_std = self.policy(z).float().chunk(2, -1)
        low, high = self.args.log_std_range
        log_std = low + (high - low) * (raw_std.tanh() + 1) / 2
        epsilon = noise(torch.randn, mean) if sample else torch.zeros_like(mean)
        log_prob = (-epsilon.square() / 2 - log_std - math.log(2 * math.pi) / 2).sum(-1)
        return (mean + log_std.exp() * epsilon).tanh(), -self.action_size * log_prob

    def q_pair(self, heads: nn.ModuleList, z: Tensor, action: Tensor, per_row: bool = False) -> Tensor:
        """The values (..., 2) of two random heads. One pair serves all of z, or each row of its first axis."""
        inputs = torch.cat([z, action], -1)
        values = torch.stack([decode(head(inputs), self.bins) for head in heads], -1)
        draws = len(z) if per_row else 1
        pair = noise(torch.rand, values[:draws, :1]).topk(2).indices
        return values.take_along_dim(pair, -1)


# ---- One update ----


def weighted_mean(losses: Tensor, mask: Tensor, rho: float) -> Tensor:
    """The mean of ρ^t loss_t, over time and batch. (T, B) -> ()"""
    weights = rho ** torch.arange(len(losses), device=losses.device)
    return (weights[:, None] * mask * losses).mean()


def model_loss(model: WorldModel, batch: Tensors, args: Args) -> tuple[Tensor, Tensors]:
    """Roll z_0 = h(o_0) along the recorded actions. Returns the latents (H + 1, B, Z), and the losses.

    z_{t+1} is fitted to z' = sg h(o_{t+1}), R to r_t, E to e_t, and each Q to r_t + γ (1 - e_t) min Q̄(z', π(z')).
    """
    actions = batch["action"]
    rewards = batch["reward"]
    terminals = batch["terminal"].float()
    mask = batch["mask"]
    if args.normalize:
        rewards = rewards / torch.hypot(model.reward_moments.mean, model.reward_moments.std())  # the root mean square

    with torch.no_grad():
        next_z = model.encoder({name: batch[name][1:] for name in model.encoder.example})
        next_action, _ = model.pi(next_z)
        next_q = model.q_pair(model.q_target, next_z, next_action).amin(-1)
        td_target = rewards + model.gamma * (1 - terminals) * next_q

    rollout = [model.encoder({name: batch[name][0] for name in model.encoder.example})]
    for action in actions:
        rollout.append(model.next(rollout[-1], action))
    z = torch.stack(rollout)
    inputs = torch.cat([z[:-1], actions], -1)
    q_logits = torch.stack([head(inputs) for head in model.q])

    consistency = weighted_mean((z[1:] - next_z).square().mean(-1), mask, args.rho)
    reward = weighted_mean(two_hot_loss(model.reward(inputs), rewards, model.bins), mask, args.rho)
    value = weighted_mean(two_hot_loss(q_logits, td_target, model.bins).mean(0), mask, args.rho)
    termination = z.new_zeros(())
    if model.episodic:
        termination = F.binary_cross_entropy_with_logits(model.termination(z[1:])[..., 0], terminals, weight=mask)

    total = (
        args.consistency_scale * consistency
        + args.reward_scale * reward
        + args.value_scale * value
        + args.termination_scale * termination
    )
    return z, {"model": total, "consistency": consistency, "reward": reward, "value": value, "termination": termination}


def percentiles(values: Tensor) -> tuple[Tensor, Tensor]:
    """The 5th and the 95th, as Tensor.quantile gives them. That would make the host wait for a GPU."""
    ordered = values.flatten().sort().values
    tail, share = divmod(0.05 * (len(ordered) - 1), 1)
    outer = int(tail)
    inner = min(outer + 1, len(ordered) - 1)
    return ordered[outer].lerp(ordered[inner], share), ordered[-1 - outer].lerp(ordered[-1 - inner], share)


def policy_loss(model: WorldModel, z: Tensor, mask: Tensor, args: Args) -> Tensors:
    """-(Q(z, π(z)) / S + β entropy), where S follows the range from Q's 5th to its 95th percentile."""
    action, entropy = model.pi(z)
    q = model.q_pair(model.q, z, action).mean(-1)
    low, high = percentiles(q[0].detach())
    scale = model.q_scale.lerp((high - low).clamp(min=1), args.tau)

    reached = torch.cat([torch.ones_like(mask[:1]), mask])  # (H + 1, B): z_0 is always real
    loss = -weighted_mean(q / scale + args.entropy_bonus * entropy, reached, args.rho)
    return {"policy": loss, "entropy": entropy.mean(), "q": q[0].mean(), "q_scale": scale}


class TDMPC2(nn.Module):
    """The model and its optimisers. The environment's `time_limit`, in steps, decides γ and the authors' prefill."""

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        args: Args,
        device: torch.device | str = "cpu",
        *,
        time_limit: int | None = None,
    ) -> None:
        super().__init__()
        args.check()
        self.args = args
        self.device = torch.device(device)
        self.prefill = authors_prefill(time_limit, args) if args.prefill is None else args.prefill
        self.model = WorldModel(observation_space, action_space, discount(time_limit, args), args)
        self.to(device).eval()

        model = self.model
        encoder: Any = {"params": model.encoder.parameters(), "lr": args.lr * args.encoder_lr_scale}
        heads = {"params": nn.ModuleList([model.dynamics, model.reward, model.termination, model.q]).parameters()}
        self.optimizers = {
            "model": torch.optim.Adam([encoder, heads], args.lr, fused=True),
            "policy": torch.optim.Adam(model.policy.parameters(), args.lr, eps=1e-5, fused=True),
        }
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size * args.horizon)
        self.model_loss = torch.compile(model_loss, disable=not args.compile)
        self.policy_loss = torch.compile(policy_loss, disable=not args.compile)
        optimizers = self.optimizers.values()
        self.update = common.cuda_graph(self.update, args, device, optimizers, lambda: model.episodic)  # type: ignore

    def update(self, batch: Tensors) -> Tensors:
        """Fit the model, improve the policy against the new Q, and Polyak-average the target heads."""
        model = self.model
        args = self.args
        model.q.train()  # dropout is on for these two losses alone
        with self.precision.autocast():
            z, metrics = self.model_loss(model, batch, args)
        metrics["model_grad_norm"] = self.descend(metrics["model"], self.optimizers["model"])
        with self.precision.autocast():
            metrics |= self.policy_loss(model, z.detach(), batch["mask"], args)
        metrics["policy_grad_norm"] = self.descend(metrics["policy"], self.optimizers["policy"])
        model.q.eval()

        model.q_scale.copy_(metrics["q_scale"].detach())
        for target, live in zip(model.q_target.parameters(), model.q.parameters(), strict=True):
            target.lerp_(live.detach(), args.tau)
        return {f"losses/{name}": value.detach() for name, value in metrics.items()}

    def descend(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
        """One step on the optimiser's own parameters; no others get a gradient. Returns its norm before clipping."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
        optimizer.step()
        return norm


# ---- The planner: model predictive path integral control (MPPI) ----


def plan_values(model: WorldModel, start: Tensor, plans: Tensor, args: Args) -> Tensor:
    """Σ_t γ^t w_t R(z_t, a_t) + γ^H w_H Q(z_H, π(z_H)), where w is survival. (B, Z), (B, N, H, A) -> (B, N)"""
    z = start[:, None].expand(-1, plans.shape[1], -1)
    value = z.new_zeros(z.shape[:2])
    weight = z.new_ones(z.shape[:2])  # γ^t w_t
    for action in plans.unbind(2):
        value = value + weight * decode(model.reward(torch.cat([z, action], -1)), model.bins)
        z = model.next(z, action)
        weight = model.gamma * weight
        if model.episodic:
            ends = model.termination(z)[..., 0].sigmoid()
            survives = ends <= 0.5 if args.hard_termination else 1 - ends
            weight = weight * survives

    last_action, _ = model.pi(z)
    q = model.q_pair(model.q, z, last_action, per_row=True).mean(-1)
    return (value + weight * q).nan_to_num(0)


def refit(plans: Tensor, values: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The K best plans, their weights softmax(temperature · value), and their weighted mean and deviation."""
    best = values.topk(args.elites)
    elites = plans.take_along_dim(best.indices[..., None, None], 1)
    weights = (args.temperature * best.values).softmax(-1)
    mean = (weights[..., None, None] * elites).sum(1)
    variance = (weights[..., None, None] * (elites - mean[:, None]).square()).sum(1)
    return elites, weights, mean, variance.sqrt().clamp(*args.std_range)


def policy_plans(model: WorldModel, start: Tensor, args: Args) -> Tensor:
    """The candidates that π proposes, by acting in the model. (B, Z) -> (B, --policy-candidates, H, A)"""
    z = start[:, None].expand(-1, args.policy_candidates, -1)
    actions = [model.pi(z)[0]]
    for _ in range(args.horizon - 1):
        z = model.next(z, actions[-1])
        actions.append(model.pi(z)[0])
    return torch.stack(actions, 2)


def straying_costs(model: WorldModel, proposed: Tensor, plans: Tensor, args: Args) -> Tensor:
    """κ S times each plan's mean squared distance from π's. Far from that, a search finds the model's errors."""
    distances = (plans - proposed.mean(1, keepdim=True)).square().mean((2, 3))
    has_learned = model.encoder.moments[0].count >= PULL_FROM
    return has_learned * args.policy_pull * model.q_scale * distances


def plan(model: WorldModel, start: Tensor, last_mean: Tensor, explore: bool, args: Args) -> tuple[Tensor, Tensor]:
    """The action (B, A) to take at the latents (B, Z), and the mean (B, H, A) that warm-starts the next search."""
    proposed = policy_plans(model, start, args)
    samples = args.candidates - args.policy_candidates
    iterations = args.iterations
    if model.action_size >= 20:
        iterations += 2

    mean = F.pad(last_mean[:, 1:], (0, 0, 0, 1))  # shifted one step earlier
    std = torch.full_like(mean, args.std_range[1])
    for _ in range(iterations):
        epsilon = noise(torch.randn, mean[:, None].expand(-1, samples, -1, -1))
        sampled = (mean[:, None] + std[:, None] * epsilon).clamp(-1, 1)
        plans = torch.cat([proposed, sampled], 1)
        values = plan_values(model, start, plans, args)
        if args.policy_pull and args.policy_candidates and model.episodic and not explore:
            values = values - straying_costs(model, proposed, plans, args)
        elites, weights, mean, std = refit(plans, values, args)

    gumbel = -(-noise(torch.rand, weights).log()).log()
    chosen = (weights.log() + gumbel).argmax(-1)  # an elite, drawn by its weight
    action = elites[:, :, 0].take_along_dim(chosen[:, None, None], 1)[:, 0]
    if explore:
        action = action + std[:, 0] * noise(torch.randn, action)
    return action.clamp(-1, 1), mean


# ---- Encoders ----


class Moments(nn.Module):
    """A running mean and variance (Welford's method). An image's pixels share one variance."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.pooled = len(shape) > 1
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.zeros(shape))

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.var.sqrt() <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = not constant.all()
        if self.inherited and not self.pooled:
            own_size = torch.where(self.mean == 0, 1, self.mean.abs())
            self.var.copy_(torch.where(constant, own_size.square(), self.var))

    def track(self, x: Tensor) -> None:
        if self.inherited:
            return
        x = x.to(self.mean)
        self.count.add_(1)
        deviation = x - self.mean
        self.mean.add_(deviation / self.count)
        self.var.add_((deviation * (x - self.mean) - self.var) / self.count)

    def std(self) -> Tensor:
        var = self.var.mean() if self.pooled else self.var
        return var.sqrt().maximum(1e-6 * self.mean.abs()).clamp(min=1e-12)  # never magnify rounding errors


class CNN(nn.Module):
    """Frames (..., frames, channels, 64, 64) are shifted at random, and convolved down to (Z / 16, 4, 4)."""

    def __init__(self, channels: int, args: Args) -> None:
        super().__init__()
        require(args.latent_size % 16 == 0, "With images, --latent-size must be a multiple of 16.")
        depth = args.cnn_depth
        self.net = nn.Sequential(
            nn.Conv2d(args.image_frames * channels, depth, 7, stride=2),
            nn.ReLU(),
            nn.Conv2d(depth, depth, 5, stride=2),
            nn.ReLU(),
            nn.Conv2d(depth, depth, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(depth, args.latent_size // 16, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        images = x.flatten(-4, -3).flatten(0, -4)
        offsets = (7 * noise(torch.rand, images[:, 0, :2, :1])).long() - 3  # up to 3 pixels, repeating the edge
        rows, columns = (torch.arange(64, device=x.device) + offsets).clamp(0, 63).unbind(1)
        shifted = images.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None], 3)
        return self.net(shifted).reshape(*x.shape[:-4], -1)


def image_range(image: Box, args: Args) -> tuple[float, float]:
    """The values that are stored as 0 and as 255."""
    any_scale_serves = args.normalize and image.dtype != "uint8"  # it is standardised, and never rounded
    if any_scale_serves or not args.scale_by_bounds:
        return 0, 255
    low, high = float(image.low.min()), float(image.high.max())
    require(high - low < 1e30, "An image has no bounds to take its scale from. Declare them, or pass --normalize.")
    return (low, high) if low < high else (0, 255)


class Encoder(nn.Module):
    """A CNN for each image, and an MLP for all other entries joined. Their outputs are summed before SimNorm."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        super().__init__()
        require(not isinstance(space, gym.spaces.Graph), "Unsupported observations: a Graph. Use dagger.py.")
        self.args = args
        entries = common.by_name(space)
        self.images = {name: image_range(entry, args) for name, entry in entries.items() if common.is_image(entry)}
        self.example = self.prepare(common.as_tensors(common.blank_obs(space), space))

        self.moments: Any = nn.ModuleList(Moments(x.shape) for x in self.example.values())
        self.nets = nn.ModuleList(CNN(len(self.example[name]), args) for name in self.images)
        if "vector" in self.example:
            hidden = [args.encoder_units] * args.encoder_layers
            self.nets.append(mlp([len(self.example["vector"]), *hidden, args.latent_size], norm_output=True))

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """One raw observation, as the replay buffer stores it."""
        entries = common.by_name(obs)
        row = {}
        for name, (low, high) in self.images.items():
            image = common.as_frames(entries.pop(name)).flatten(0, 1)  # frames that come stacked become channels
            scaled = (image.float() - low) * (255 / (high - low))
            resized = F.adaptive_avg_pool2d(scaled[None], 64)[0]
            row[name] = resized.round().clamp(0, 255).byte() if image.dtype == torch.uint8 else resized
        if entries:
            row["vector"] = common.flat(entries)
        return row

    def prepare_batch(self, obs: Tensor | Tensors, device: torch.device | str = "cpu") -> Tensors:
        """`obs` is on the CPU and moves afterwards, because MPS resizes only by whole factors."""
        return {name: x.to(device) for name, x in torch.vmap(self.prepare)(obs).items()}

    def forward(self, rows: Tensors) -> Tensor:
        outputs = []
        for name, moments, net in zip(self.example, self.moments, self.nets, strict=True):
            x = rows[name]
            if self.args.normalize:
                x = ((x - moments.mean) / moments.std()).clamp(-10, 10)
            elif name in self.images:
                x = x / 255 - 0.5
            outputs.append(net(x))
        return simnorm(torch.stack(outputs).sum(0), self.args.simnorm_size)


# ---- The replay buffer ----


class Replay:
    """A circular replay buffer of (o_t, a_{t-1}, r_{t-1}, terminal, ended, t), where t is 0 at a reset.

    The environments add a row each in turn, so the rows of one lie `streams` apart.
    """

    def __init__(self, model: WorldModel, args: Args) -> None:
        self.args = args
        self.capacity = args.buffer_size
        self.streams = args.num_envs
        self.count = 0
        self.images = list(model.encoder.images)
        least = (args.horizon + args.image_frames + 1) * self.streams
        require(self.capacity >= least, f"--buffer-size must be at least {least} for this --horizon and --num-envs.")

        example = model.encoder.example | {
            "action": torch.zeros(model.action_size),
            "reward": torch.zeros(()),
            "terminal": torch.tensor(False),
            "ended": torch.tensor(False),
            "t": torch.tensor(0),
        }
        size = self.capacity * sum(x.nbytes for x in example.values())
        common.require_memory(size, f"A replay of {self.capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: torch.empty(self.capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}

    def add(self, row: Tensors) -> None:
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        self.count += 1

    def read(self, name: str, rows: Tensor) -> Tensor:
        return self.columns[name][rows % self.capacity]

    def has_next(self, rows: Tensor) -> Tensor:
        return rows + self.streams < self.count

    def is_last(self, rows: Tensor) -> Tensor:
        """Whether each row ends its episode. Where a resume cut one short, only the reset after it shows that."""
        reset_follows = self.has_next(rows) & (self.read("t", rows + self.streams) == 0)
        return self.read("ended", rows) | reset_follows

    def uniform_starts(self, windows: int, oldest: int) -> Tensor:
        """The numbers of the windows' first rows. Every transition is equally likely."""
        stop = self.count - self.streams
        starts = torch.randint(oldest, stop, (windows,))
        while (redraw := self.is_last(starts)).any():
            starts[redraw] = torch.randint(oldest, stop, (int(redraw.sum()),))
        return starts

    def whole_starts(self, windows: int, oldest: int) -> Tensor:
        """The same for --whole-windows: a finished episode, then a window that lies inside it."""
        horizon = self.args.horizon
        rows = torch.arange(oldest, self.count)
        ends = rows[self.is_last(rows)]
        lengths = self.read("t", ends).minimum((ends - oldest) // self.streams)  # of what the buffer still holds
        choices = lengths - horizon + 1  # windows in each episode
        require((choices > 0).any(), "No episode has filled --horizon. Raise --prefill, or drop --whole-windows.")

        episodes = (choices > 0).float().multinomial(windows, replacement=True)
        steps_before_end = horizon + (choices[episodes] * torch.rand(windows)).long()
        return ends[episodes] - self.streams * steps_before_end

    def sample(self, windows: int, device: torch.device | str = "cpu") -> Tensors:
        """H + 1 observations and the H steps between them. Past an episode's end the mask is 0."""
        args = self.args
        oldest = max(0, self.count - self.capacity + (args.image_frames - 1) * self.streams)  # that has its frames
        draw_starts = self.whole_starts if args.whole_windows else self.uniform_starts
        rows = [draw_starts(windows, oldest)]
        for _ in range(args.horizon):
            goes_on = self.has_next(rows[-1]) & ~self.is_last(rows[-1])
            rows.append(torch.where(goes_on, rows[-1] + self.streams, rows[-1]))
        index = torch.stack(rows)  # (H + 1, B)

        ages = torch.arange(args.image_frames).flip(0).minimum(self.read("t", index)[..., None])
        frames = index[..., None] - self.streams * ages  # oldest first; a reset's frame stands in for earlier ones
        batch = {name: self.read(name, frames if name in self.images else index) for name in self.columns}
        batch |= {name: batch[name][1:] for name in ("action", "reward", "terminal")}
        batch["mask"] = (index[1:] > index[:-1]).float()
        return {name: x.to(device) for name, x in batch.items()}


# ---- Acting, and the loop ----


class Policy(nn.Module):
    """`action, state = policy(obs, state)` in the environment's units. This is what --export writes.

    The state is [the last plan, 1, each image's latest frames], and zeros after a reset.
    """

    def __init__(self, agent: TDMPC2) -> None:
        super().__init__()
        self.model = agent.model
        self.args = agent.args

        encoder = self.model.encoder
        plan_size = self.args.horizon * self.model.action_size if self.args.mpc else 0
        history_sizes = [self.args.image_frames * encoder.example[name].numel() for name in encoder.images]
        flag_size = 1 if encoder.images else 0  # only the frames need to know of a reset
        self.sizes = [plan_size, flag_size, *history_sizes]

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = {name: x[None] for name, x in self.model.encoder.prepare(obs).items()}
        action, state = self.act(rows, state[None], explore=self.args.eval_sampled)
        return self.model.actions.to_env(action[0]), state[0]

    @torch.no_grad()
    def act(self, rows: Tensors, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] for a batch of prepared observations."""
        mean, started, *histories = state.split(self.sizes, -1)
        first = ~started.any(-1)[:, None, None, None, None]
        stacks = {}  # each (B, frames, channels, 64, 64)
        for name, history in zip(self.model.encoder.images, histories, strict=True):
            frame = rows[name][:, None]
            past = history.unflatten(1, (-1, *rows[name].shape[1:]))
            stacks[name] = torch.where(first, frame, torch.cat([past[:, 1:], frame], 1))

        z = self.model.encoder(rows | stacks)
        if self.args.mpc:
            action, mean = plan(self.model, z, mean.unflatten(1, (self.args.horizon, -1)), explore, self.args)
        else:
            action, _ = self.model.pi(z, sample=explore)

        next_state = [mean, torch.ones_like(started), *stacks.values()]
        return action, torch.cat([part.flatten(1) for part in next_state], 1)


def make_player(agent: TDMPC2) -> common.Player:
    policy = Policy(agent)

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = agent.model.encoder.prepare_batch(envs.obs(), agent.device)
        actions, state = policy.act(rows, state, explore=agent.args.eval_sampled)
        return agent.model.actions.to_env(actions), state

    return common.Player(act, torch.zeros(sum(policy.sizes), device=agent.device))


def updates_earned(step: int, prefill: int, args: Args) -> int:
    """By this environment step. Those of the prefill all come at its end, as pretraining."""
    if step < prefill:
        return 0
    return int(step / (args.update_every or args.action_repeat))


def learn(agent: TDMPC2, env: common.Recorder, run: common.Run, args: Args) -> None:
    model = agent.model
    envs = common.Envs(env, args)
    replay = Replay(model, args)
    policy = Policy(agent)
    explore = torch.compile(partial(policy.act, explore=True), disable=not args.compile)
    explore = common.cuda_graph(explore, args, agent.device, branch=lambda: model.episodic)
    memory = common.Memory(state=torch.zeros(len(envs), sum(policy.sizes), device=agent.device))
    run.initialise(agent, args.init, statistics=Moments)
    run.notices.append(str(agent.precision))
    run.start(envs, agent, replay, player=memory, **agent.optimizers)

    while run.step < args.total_timesteps:
        if run.step < agent.prefill or envs.ended.all():  # those that have ended are reset, whatever the action
            actions = 2 * torch.rand(len(envs), model.action_size, device=agent.device) - 1
        else:
            obs = model.encoder.prepare_batch(envs.obs(), agent.device)
            with torch.inference_mode():  # a fifth quicker than no_grad on products this small
                actions, state = explore(obs, memory["state"])
            memory["state"].copy_(state)
        envs.step(model.actions.to_env(actions))
        actions = envs.executed(actions, model.actions.from_env)
        memory["state"][envs.first] = 0

        rows = model.encoder.prepare_batch(envs.obs()) | {
            "action": actions.cpu().masked_fill(envs.first[:, None], 0),  # no action leads to a reset
            "reward": envs.reward,
            "terminal": envs.terminated,
            "ended": envs.ended,
            "t": torch.tensor([len(each.actions) for each in envs]),
        }
        for row in common.each_row(rows):
            replay.add(row)
            model.track(row)

        updates_made = updates_earned(run.step, agent.prefill, args)
        run.step = envs.total_steps
        run.log_episodes(envs)
        for _ in range(updates_made, updates_earned(run.step, agent.prefill, args)):
            metrics = agent.update(replay.sample(args.batch_size, agent.device))
            common.require_finite(metrics, run.step)
            if run.due("losses", args.log_every):
                run.log(metrics)

        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()

    if updates_earned(run.step, agent.prefill, args) == 0:
        remedy = "Raise --total-timesteps, or lower --prefill or --update-every."
        common.say(f"No update was made in {run.step} steps, so this run has learned nothing. {remedy}")


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, **PRESETS)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        common.use_tf32(run.device)  # as the authors do
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
        with common.make_env(args) as env:  # anew, with the chosen action repeat
            make_agent = partial(TDMPC2, time_limit=time_limit_of(env))
            agent = run.build(make_agent, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            run.finish(common.evaluate(player, args))

        policy = Policy(agent)
        facts = {"state_size": sum(policy.sizes), **agent.model.actions.facts}
        return common.conclude(run, env, player, policy, facts)


if __name__ == "__main__":
    train(common.parse_args(Args, None, **PRESETS))
