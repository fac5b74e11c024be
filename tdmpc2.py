"""TD-MPC2: learn a latent model with no decoder, plan a few steps in it, and let a Q-function value the rest.

    python tdmpc2.py    # Pendulum, on a laptop's CPU

Paper: Hansen, Su and Wang, TD-MPC2: Scalable, Robust World Models for Continuous Control, ICLR 2024,
https://arxiv.org/abs/2310.16828. Departures from it (docs/tdmpc2.md has the reasons, and the flags that undo them):
- Small networks, a small search, and normalised observations and rewards. The presets have none of these.
- The termination head starts by itself at the first termination, and the planner uses its probability.
- A window may pass its episode's end, where it is masked, so that the shortest episode is used too.

Shapes: H horizon, B windows or environments, N candidates, K elites, Z latent, A action. `sg` is stop-gradient.
"""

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
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, NonNegative, Positive, Size, Whole, make_env, noise, require

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """TD-MPC2. Rerun a command to resume its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: Count = 4500  # training budget, in environment steps
    preset: Literal["paper", "1M", "5M"] | None = None  # the authors' settings (paper is 5M); other flags override it
    eval_every: Whole = 10_000  # steps between evaluations; 0 is only at the end, with at most --num-envs open
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit

    # Observations, actions and the replay buffer
    action_repeat: Count = 1  # environment steps per decision
    action_low: tuple[float, ...] = ()  # narrower lower bounds, one per action dimension
    action_high: tuple[float, ...] = ()  # narrower upper bounds; equal bounds fix a dimension
    pixels: bool = False  # learn from rendered frames instead of the observation
    image_frames: Size = 3  # frame stacking: the encoder sees this many of an image's latest frames
    normalize: bool = True  # standardise observations, and divide rewards by their root mean square
    prefill: Whole | None = 2400  # steps of random actions; None is 5 time limits, and at least 1,000 decisions
    update_every: Positive | None = None  # environment steps per gradient update; None is one update per decision
    buffer_size: Count = 200_000  # capacity of the replay buffer, in time steps
    batch_size: Count = 64  # B, sequences (windows) per batch
    whole_windows: bool = False  # as the authors: draw a finished episode, then a window that lies inside it

    # Network sizes
    latent_size: Size = 64  # Z, size of the latent state
    simnorm_size: Size = 8  # entries of the latent that share a softmax
    units: Size = 64  # width of the hidden layers, except the encoder's
    encoder_units: Size = 64  # width of the encoder's hidden layers
    encoder_layers: Size = 1  # hidden layers of the encoder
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
    lr: Positive = 1e-3  # learning rate of the world model and the policy
    encoder_lr_scale: Positive = 0.3  # the encoder's learning rate, as a multiple of --lr
    max_grad_norm: Positive = 20.0  # maximum norm for gradient clipping
    tau: Fraction = 0.04  # rate of Polyak averaging, for the target heads and the scale of Q

    # Planning
    mpc: bool = True  # act by model-predictive control; without it, act and export with the policy network alone
    candidates: Count = 64  # N, action sequences scored in each MPPI iteration
    policy_candidates: Whole = 8  # how many of the candidates the policy proposes
    elites: Count = 8  # K, the best candidates, to which the sampling distribution is refitted
    iterations: Count = 3  # MPPI iterations per decision; 2 more with 20 or more action dimensions
    temperature: NonNegative = 0.5  # an elite's weight is proportional to exp(this · its value)
    std_range: tuple[float, float] = (0.05, 2.0)  # bounds of the planner's σ, which starts at the upper one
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


PAPER: dict[str, Any] = {
    "action_repeat": 2, "normalize": False, "prefill": None, "buffer_size": 1_000_000, "batch_size": 256,
    "latent_size": 512, "units": 512, "encoder_units": 256, "cnn_depth": 32, "num_q": 5, "dropout": 0.01,
    "discount_range": (0.95, 0.995), "lr": 3e-4, "tau": 0.01,
    "candidates": 512, "policy_candidates": 24, "elites": 64, "iterations": 6, "total_timesteps": 100_000,
}  # fmt: skip
PRESETS = {"paper": PAPER, "5M": PAPER, "1M": PAPER | {"latent_size": 128, "units": 384, "cnn_depth": 8, "num_q": 2}}


# ---- The world model ----


class Mish(nn.Module):
    """x tanh(softplus(x)), written with one exponential, which on a CPU takes under half the time of nn.Mish."""

    def forward(self, x: Tensor) -> Tensor:
        e = x.clamp(max=20).exp()
        n = e * (e + 2)
        return x * (n / (n + 2))


def mlp(sizes: list[int], dropout: float = 0, norm_output: bool = False) -> nn.Sequential:
    linears = [nn.Linear(*pair) for pair in pairwise(sizes)]
    for linear in linears:
        nn.init.normal_(linear.weight, std=0.02)
        nn.init.zeros_(linear.bias)

    layers: Any = [layer for linear in linears for layer in (linear, nn.LayerNorm(linear.out_features), Mish())]
    layers.insert(1, nn.Dropout(dropout) if dropout else nn.Identity())
    return nn.Sequential(*layers[: -1 if norm_output else -2])


def simnorm(x: Tensor, size: int) -> Tensor:
    """A softmax over each group of `size` entries, which keeps the latent bounded and sparse."""
    return x.unflatten(-1, (-1, size)).softmax(-1).flatten(-2)


def two_hot_loss(logits: Tensor, y: Tensor, bins: Tensor) -> Tensor:
    """The cross-entropy with a target that shares symlog(y) = sign(y) log(1 + |y|) between its two nearest bins."""
    symlog = (y.sign() * y.abs().log1p()).clamp(bins[0], bins[-1])
    distance = (symlog[..., None] - bins).abs() * (len(bins) - 1) / (bins[-1] - bins[0])
    return -((1 - distance).relu() * logits.log_softmax(-1)).sum(-1)


def decode(logits: Tensor, bins: Tensor) -> Tensor:
    symlog = logits.softmax(-1) @ bins
    return symlog.sign() * symlog.abs().expm1()


class WorldModel(nn.Module):
    """The encoder h(o), dynamics d(z, a), reward R(z, a), termination E(z), policy π(z) and heads Q_i(z, a)."""

    def __init__(self, space: gym.Space, action_size: int, gamma: float, args: Args) -> None:
        super().__init__()
        self.args, self.action_size, self.gamma = args, action_size, gamma
        from_z, from_za = ([args.latent_size + extra, args.units, args.units] for extra in (0, action_size))

        self.encoder = Encoder(space, args)
        self.dynamics = mlp([*from_za, args.latent_size], norm_output=True)
        self.reward = mlp([*from_za, args.bins])
        self.termination = mlp([*from_z, 1])
        self.policy = mlp([*from_z, 2 * action_size])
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
        mean, raw_std = self.policy(z).chunk(2, -1)
        low, high = self.args.log_std_range
        log_std = low + (high - low) * (raw_std.tanh() + 1) / 2
        epsilon = noise(torch.randn, mean) if sample else torch.zeros_like(mean)
        log_prob = (-epsilon.square() / 2 - log_std - math.log(2 * math.pi) / 2).sum(-1)
        return (mean + log_std.exp() * epsilon).tanh(), -self.action_size * log_prob

    def q_pair(self, heads: nn.ModuleList, z: Tensor, action: Tensor, per_row: bool = False) -> Tensor:
        """The values (..., 2) of two random heads. One pair serves all of z, or each row of its first axis."""
        inputs = torch.cat([z, action], -1)
        values = torch.stack([decode(head(inputs), self.bins) for head in heads], -1)
        pair = noise(torch.rand, values[: len(z) if per_row else 1, :1]).topk(2).indices
        return values.take_along_dim(pair, -1)


# ---- One update ----


def weighted_mean(losses: Tensor, mask: Tensor, rho: float) -> Tensor:
    """The mean of ρ^t loss_t, over time and batch. (T, B) -> ()"""
    return (rho ** torch.arange(len(losses), device=losses.device)[:, None] * mask * losses).mean()


def model_loss(model: WorldModel, batch: Tensors, args: Args) -> tuple[Tensor, Tensors]:
    """Roll z_0 = h(o_0) along the recorded actions. Returns the latents (H + 1, B, Z), and the losses.

    z_{t+1} is fitted to z' = sg h(o_{t+1}), R to r_t, E to e_t, and each Q to r_t + γ (1 - e_t) min Q̄(z', π(z')).
    """
    actions, terminals, mask = batch["action"], batch["terminal"].float(), batch["mask"]
    with torch.no_grad():
        unit = torch.hypot(model.reward_moments.mean, model.reward_moments.std()) if args.normalize else 1
        rewards = batch["reward"] / unit
        next_z = model.encoder({name: batch[name][1:] for name in model.encoder.example})
        next_q = model.q_pair(model.q_target, next_z, model.pi(next_z)[0]).amin(-1)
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

    total = args.consistency_scale * consistency + args.reward_scale * reward
    total = total + args.value_scale * value + args.termination_scale * termination
    return z, {"model": total, "consistency": consistency, "reward": reward, "value": value, "termination": termination}


def policy_loss(model: WorldModel, z: Tensor, mask: Tensor, args: Args) -> Tensors:
    """-(Q(z, π(z)) / S + β entropy), where S follows the range from Q's 5th to its 95th percentile."""
    action, entropy = model.pi(z)
    q = model.q_pair(model.q, z, action).mean(-1)
    low, high = q[0].detach().quantile(q.new_tensor([0.05, 0.95]))
    scale = model.q_scale.lerp((high - low).clamp(min=1), args.tau)

    reached = torch.cat([torch.ones_like(mask[:1]), mask])
    loss = -weighted_mean(q / scale + args.entropy_bonus * entropy, reached, args.rho)
    return {"policy": loss, "entropy": entropy.mean(), "q": q[0].mean(), "q_scale": scale}


class TDMPC2(nn.Module):
    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        args: Args,
        device: torch.device | str = "cpu",
        time_limit: int | None = None,
    ) -> None:
        super().__init__()
        self.args, self.device = args, torch.device(device)
        box = common.action_box(action_space)
        self.action_shape, self.bounds = (
            box.shape,
            tuple(map(torch.tensor, common.env.actions.bounds(box, args.action_low, args.action_high))),
        )

        decisions = math.ceil(time_limit / args.action_repeat) if time_limit else 500
        gamma = min(max(1 - args.discount_denom / decisions, args.discount_range[0]), args.discount_range[1])
        self.prefill = max(1000, 5 * decisions) * args.action_repeat if args.prefill is None else args.prefill
        self.model = model = WorldModel(observation_space, math.prod(box.shape), gamma, args)
        self.to(device).eval()

        encoder: Any = {"params": model.encoder.parameters(), "lr": args.lr * args.encoder_lr_scale}
        heads = {"params": nn.ModuleList([model.dynamics, model.reward, model.termination, model.q]).parameters()}
        self.optimizers = {
            "model": torch.optim.Adam([encoder, heads], args.lr, fused=True),
            "policy": torch.optim.Adam(model.policy.parameters(), args.lr, eps=1e-5, fused=True),
        }
        self.model_loss = torch.compile(model_loss, disable=not args.compile)
        self.policy_loss = torch.compile(policy_loss, disable=not args.compile)

    def update(self, batch: Tensors) -> Tensors:
        """Fit the model, improve the policy against the new Q, and Polyak-average the target heads."""
        model, args = self.model, self.args
        model.q.train()  # dropout is on for these two losses alone
        z, metrics = self.model_loss(model, batch, args)
        metrics["model_grad_norm"] = self.descend(metrics["model"], self.optimizers["model"])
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
        norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm, foreach=True)
        optimizer.step()
        return norm


# ---- The planner: model predictive path integral control (MPPI) ----


def plan_values(model: WorldModel, start: Tensor, plans: Tensor, args: Args) -> Tensor:
    """Σ_t γ^t w_t R(z_t, a_t) + γ^H w_H Q(z_H, π(z_H)), where w is survival. (B, Z), (B, N, H, A) -> (B, N)"""
    z = start[:, None].expand(-1, plans.shape[1], -1)
    value, weight = z.new_zeros(z.shape[:2]), z.new_ones(z.shape[:2])
    for action in plans.unbind(2):
        value = value + weight * decode(model.reward(torch.cat([z, action], -1)), model.bins)
        z, weight = model.next(z, action), model.gamma * weight
        if model.episodic:
            ends = model.termination(z)[..., 0].sigmoid()
            weight = weight * (ends <= 0.5 if args.hard_termination else 1 - ends)

    q = model.q_pair(model.q, z, model.pi(z)[0], per_row=True).mean(-1)
    return (value + weight * q).nan_to_num(0)


def refit(plans: Tensor, values: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The K best plans, their weights softmax(temperature · value), and their weighted mean and deviation."""
    best = values.topk(args.elites)
    elites = plans.take_along_dim(best.indices[..., None, None], 1)
    weights = (args.temperature * best.values).softmax(-1)
    mean = (weights[..., None, None] * elites).sum(1)
    variance = (weights[..., None, None] * (elites - mean[:, None]).square()).sum(1)
    return elites, weights, mean, variance.sqrt().clamp(*args.std_range)


def plan(model: WorldModel, start: Tensor, last_mean: Tensor, explore: bool, args: Args) -> tuple[Tensor, Tensor]:
    """The action (B, A) to take at the latents (B, Z), and the mean (B, H, A) that warm-starts the next search."""
    z = start[:, None].expand(-1, args.policy_candidates, -1)
    proposed = [model.pi(z)[0]]
    for _ in range(args.horizon - 1):
        z = model.next(z, proposed[-1])
        proposed.append(model.pi(z)[0])

    mean = F.pad(last_mean[:, 1:], (0, 0, 0, 1))  # shifted one step earlier
    std = torch.full_like(mean, args.std_range[1])
    for _ in range(args.iterations + 2 * (model.action_size >= 20)):
        epsilon = noise(torch.randn, mean[:, None].expand(-1, args.candidates - args.policy_candidates, -1, -1))
        sampled = (mean[:, None] + std[:, None] * epsilon).clamp(-1, 1)
        plans = torch.cat([torch.stack(proposed, 2), sampled], 1)
        elites, weights, mean, std = refit(plans, plan_values(model, start, plans, args), args)

    gumbel = -(-noise(torch.rand, weights).log()).log()
    chosen = (weights.log() + gumbel).argmax(-1)  # an elite, drawn by its weight
    action = elites[:, :, 0].take_along_dim(chosen[:, None, None], 1)[:, 0]
    if explore:
        action = action + std[:, 0] * noise(torch.randn, action)
    return action.clamp(-1, 1), mean


# ---- Acting, and the loop ----


class Policy(nn.Module):
    """What --export writes. Its state is [the last plan, 1, each image's latest frames], and zeros after a reset."""

    def __init__(self, agent: TDMPC2) -> None:
        super().__init__()
        self.model, self.args, self.shape = agent.model, agent.args, agent.action_shape
        self.low, self.high = (nn.Buffer(bound.to(agent.device)) for bound in agent.bounds)
        frames = [self.args.image_frames * x.numel() for x in self.model.encoder.example.values() if x.ndim > 1]
        self.sizes = [self.args.horizon * len(self.low) if self.args.mpc else 0, 1 if frames else 0, *frames]

    def to_env(self, action: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (action + 1) / 2).reshape(action.shape[:-1] + self.shape)

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = {name: x[None] for name, x in self.model.encoder.prepare(obs).items()}
        action, state = self.act(rows, state[None], explore=self.args.eval_sampled)
        return self.to_env(action[0]), state[0]

    @torch.no_grad()
    def act(self, rows: Tensors, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1] for a batch of prepared observations."""
        mean, started, *histories = state.split(self.sizes, -1)
        stacks, first = {}, ~started.any(-1)[:, None, None, None, None]
        for name, history in zip(self.model.encoder.images, histories, strict=True):
            frame, past = rows[name][:, None], history.unflatten(1, (-1, *rows[name].shape[1:]))
            stacks[name] = torch.where(first, frame, torch.cat([past[:, 1:], frame], 1))

        z = self.model.encoder(rows | stacks)
        if self.args.mpc:
            action, mean = plan(self.model, z, mean.unflatten(1, (self.args.horizon, -1)), explore, self.args)
        else:
            action, _ = self.model.pi(z, sample=explore)
        return action, torch.cat([x.flatten(1) for x in (mean, torch.ones_like(started), *stacks.values())], 1)

    def player(self) -> common.Player:
        def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
            rows = torch.vmap(self.model.encoder.prepare)(envs.obs(state.device))
            actions, state = self.act(rows, state, explore=self.args.eval_sampled)
            return self.to_env(actions), state

        return common.Player(act, self.low.new_zeros(sum(self.sizes)))


def learn(agent: TDMPC2, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs, policy, replay = common.Envs(env, args), Policy(agent), Replay(agent.model, args)
    memory = common.Memory(state=torch.zeros(len(envs), sum(policy.sizes), device=agent.device))
    act, prepare = torch.compile(policy.act, disable=not args.compile), torch.vmap(agent.model.encoder.prepare)
    run.initialise(agent, args.init, Moments)
    run.start(envs, agent, replay, player=memory, **agent.optimizers)

    while run.step < args.total_timesteps:
        if run.step < agent.prefill or envs.ended.all():  # those that have ended are reset, whatever the action
            actions = 2 * torch.rand(len(envs), agent.model.action_size, device=agent.device) - 1
        else:
            actions, memory["state"] = act(prepare(envs.obs(agent.device)), memory["state"], explore=True)
        envs.step(policy.to_env(actions))
        memory["state"][envs.first] = 0

        rows = prepare(envs.obs()) | {"action": actions, "reward": envs.reward, "terminal": envs.terminated}
        rows |= {"ended": envs.ended, "t": torch.tensor([len(env.actions) for env in envs])}
        for row in common.each_row(rows):
            replay.add(row)
            agent.model.track(row)

        previous, run.step = run.step, envs.total_steps
        run.log_episodes(envs)
        every = args.update_every or args.action_repeat
        done, owed = (int(step / every) if step >= agent.prefill else 0 for step in (previous, run.step))
        for _ in range(done, owed):  # the prefill's updates all come at its end, as pretraining
            metrics = agent.update(replay.sample(args.batch_size, agent.device))
            common.require_finite(metrics, run.step)
            if run.due("losses", args.log_every):
                run.log(metrics)
        if run.evaluation_due():
            run.log_evaluation(common.validate(policy.player(), args, envs))
        run.checkpoint()


# ---- Encoders and the replay buffer ----


class Moments(nn.Module):
    """A running mean and variance (Welford's method). An image's pixels share one variance."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count, self.pooled = nn.Buffer(torch.tensor(0)), len(shape) > 1
        self.mean, self.var = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.var.sqrt() <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = not constant.all()
        if self.inherited and not self.pooled:
            own_size = self.mean.abs() + (self.mean == 0)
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
        var = self.var.mean() if self.var.ndim > 1 else self.var
        return var.sqrt().maximum(1e-6 * self.mean.abs()).clamp(min=1e-12)  # never magnify rounding errors


class CNN(nn.Module):
    """Frames (..., frames, channels, 64, 64) are shifted at random, and convolved down to (Z / 16, 4, 4)."""

    def __init__(self, channels: int, args: Args) -> None:
        super().__init__()
        require(args.latent_size % 16 == 0, "With images, --latent-size must be a multiple of 16.")
        depths = [args.image_frames * channels, *[args.cnn_depth] * 3, args.latent_size // 16]
        convs = map(nn.Conv2d, depths, depths[1:], (7, 5, 3, 3), (2, 2, 2, 1))  # kernels and strides
        self.net = nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU())))[:-1]

    def forward(self, x: Tensor) -> Tensor:
        images = x.flatten(-4, -3).flatten(0, -4)
        offsets = (7 * noise(torch.rand, images[:, 0, :2, :1])).long() - 3  # up to 3 pixels, repeating the edge
        rows, columns = (torch.arange(64, device=x.device) + offsets).clamp(0, 63).unbind(1)
        shifted = images.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None], 3)
        return self.net(shifted).reshape(*x.shape[:-4], -1)


class Encoder(nn.Module):
    """A CNN for each image, and an MLP for all other entries joined. Their outputs are summed before SimNorm."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        super().__init__()
        require(not isinstance(space, gym.spaces.Graph), "Unsupported observations: a Graph. Use dagger.py.")
        self.args, self.images = args, [name for name, entry in common.by_name(space).items() if common.is_image(entry)]
        self.example = self.prepare(common.as_tensors(common.blank_obs(space), space))
        self.moments: Any = nn.ModuleList(Moments(x.shape) for x in self.example.values())
        self.nets = nn.ModuleList(CNN(len(self.example[name]), args) for name in self.images)
        if "vector" in self.example:
            hidden = [args.encoder_units] * args.encoder_layers
            self.nets.append(mlp([len(self.example["vector"]), *hidden, args.latent_size], norm_output=True))

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """One raw observation, as the replay buffer stores it."""
        entries, row = common.by_name(obs), {}
        for name in self.images:
            image = common.as_frames(entries.pop(name)).flatten(0, 1)  # frames that come stacked become channels
            resized = F.adaptive_avg_pool2d(image[None].float(), 64)[0]
            row[name] = resized.round().byte() if image.dtype == torch.uint8 else resized
        return row | ({"vector": common.flat(entries)} if entries else {})

    def forward(self, rows: Tensors) -> Tensor:
        outputs = []
        for name, moments, net in zip(self.example, self.moments, self.nets, strict=True):
            if self.args.normalize:
                outputs.append(net(((rows[name] - moments.mean) / moments.std()).clamp(-10, 10)))
            else:
                outputs.append(net(rows[name] if name == "vector" else rows[name] / 255 - 0.5))
        return simnorm(torch.stack(outputs).sum(0), self.args.simnorm_size)


class Replay:
    """A circular replay buffer of (o_t, a_{t-1}, r_{t-1}, terminal, ended, t). An env's rows lie `streams` apart."""

    def __init__(self, model: WorldModel, args: Args) -> None:
        self.args, self.capacity, self.count, self.streams = args, args.buffer_size, 0, args.num_envs
        least = (args.horizon + args.image_frames + 1) * self.streams
        require(self.capacity >= least, f"--buffer-size must be at least {least} for this --horizon and --num-envs.")
        example = model.encoder.example | {"action": torch.zeros(model.action_size), "reward": torch.zeros(())}
        example |= {"terminal": torch.tensor(False), "ended": torch.tensor(False), "t": torch.tensor(0)}
        size = self.capacity * sum(x.nbytes for x in example.values())
        common.require_memory(size, f"A replay of {self.capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: torch.empty(self.capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}

    def add(self, row: Tensors) -> None:
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        self.count += 1

    def read(self, name: str, rows: Tensor) -> Tensor:
        return self.columns[name][rows % self.capacity]

    def starts(self, windows: int) -> Tensor:
        """The numbers of the windows' first rows. Every transition is equally likely, unless --whole-windows."""
        horizon, streams = self.args.horizon, self.streams
        oldest = max(0, self.count - self.capacity + (self.args.image_frames - 1) * streams)  # that has its frames
        if not self.args.whole_windows:
            starts = torch.randint(oldest, self.count - streams, (windows,))
            while (ended := self.read("ended", starts)).any():
                starts[ended] = torch.randint(oldest, self.count - streams, (int(ended.sum()),))
            return starts

        rows = torch.arange(oldest, self.count)
        ends = rows[self.read("ended", rows)]
        choices = self.read("t", ends).minimum((ends - oldest) // streams) - horizon + 1  # windows in each episode
        require((choices > 0).any(), "No episode has filled --horizon. Raise --prefill, or drop --whole-windows.")
        episodes = (choices > 0).float().multinomial(windows, replacement=True)
        return ends[episodes] - streams * (horizon + (choices[episodes] * torch.rand(windows)).long())

    def sample(self, windows: int, device: torch.device | str = "cpu") -> Tensors:
        """H + 1 observations and the H steps between them. Past an episode's end the mask is 0."""
        rows = [self.starts(windows)]
        for _ in range(self.args.horizon):
            goes_on = ~self.read("ended", rows[-1]) & (rows[-1] + self.streams < self.count)
            rows.append(rows[-1] + self.streams * goes_on)
        index = torch.stack(rows)

        ages = torch.arange(self.args.image_frames).flip(0).minimum(self.read("t", index)[..., None])
        frames = index[..., None] - self.streams * ages  # oldest first; a reset's frame stands in for earlier ones
        batch = {name: self.read(name, frames if x.ndim == 4 else index) for name, x in self.columns.items()}
        batch |= {name: batch[name][1:] for name in ("action", "reward", "terminal")}
        batch["mask"] = (index[1:] > index[:-1]).float()
        return {name: x.to(device) for name, x in batch.items()}


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, **PRESETS)
    args.check()
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with make_env(args) as env:
            agent = run.build(
                partial(TDMPC2, time_limit=env.spec and env.spec.max_episode_steps),
                env.observation_space,
                env.action_space,
                args,
            )
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        policy = Policy(agent)
        if not run.result or args.render:
            run.finish(common.evaluate(policy.player(), args))
        low, high = (bound.tolist() for bound in agent.bounds)
        facts = {"state_size": sum(policy.sizes), "action_low": low, "action_high": high}
        return common.conclude(run, env, policy.player(), policy, facts)


if __name__ == "__main__":
    train(common.parse_args(Args, None, **PRESETS))
