"""Recurrent SAC: off-policy soft actor-critic for POMDPs, with R2D2's prioritized sequence replay and burn-in.

    python sac_rnn.py                                        # Pendulum without the velocity, in 1-3 minutes
    python sac_rnn.py --cell none                            # the same without memory, which fails
    python sac_rnn.py --env folio_envs:CueRecall-v0 --total-timesteps 5000

Papers: Haarnoja et al., Soft Actor-Critic Algorithms and Applications, https://arxiv.org/abs/1812.05905; and for the
replay, Kapturowski et al., Recurrent Experience Replay in Distributed Reinforcement Learning (R2D2), ICLR 2019.
Discrete actions follow Christodoulou, Soft Actor-Critic for Discrete Action Settings, https://arxiv.org/abs/1910.07207.
Departures from them (docs/sac_rnn.md has the reasons):
- One learner, one-step TD targets and short sequences. Observations are standardised, and rewards scaled.
- Small networks, high learning rates that are annealed to 0, and fast Polyak averaging.

The file reads: networks, losses, update, replay buffer, loop. Normalisation and the exported policy follow.
Shapes: N sequences (windows) of B burn-in and L trained steps, K action samples, or every discrete action;
X input, H state, Z features, A action.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, Positive, Size, Whole, flat, make_env, require

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """Recurrent SAC. Rerun a command to resume its run."""

    env: str = "folio_envs:PendulumNoVelocity-v0"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: Count = 15_000  # training budget, in environment steps
    eval_every: Whole = 5000  # steps between evaluations; 0 is only at the end, with at most --num-envs open

    # Memory
    cell: Literal["lstm", "gru", "none"] = "lstm"  # the recurrent cell; none sees the current observation alone
    obs_keep: tuple[int, ...] = ()  # see only these entries of the flattened observation; by default all
    reward_input: bool = False  # also feed the previous reward to the RNN
    input_gain: Positive = 5.0  # multiplies the RNN's input, so that small changes show from the start

    # Replay buffer
    prefill: Whole = 1000  # steps of random actions before learning starts
    buffer_size: Count = 100_000  # replay buffer capacity, in time steps; an episode's last observation counts too
    batch_size: Count = 32  # N, sequences per update
    batch_length: Count = 12  # L, trained steps per sequence (BPTT length); set it above the longest delay to remember
    burn_in: Whole = 4  # B, burn-in steps that refresh the recurrent state before a sequence
    stride: Count = 4  # S, steps between the starts of sequences
    state_init: Literal["stored", "zero"] = "stored"  # the recurrent state from which burn-in starts
    priority_exponent: Fraction = 0.6  # ω, the exponent of prioritized replay; 0 is uniform replay
    importance_exponent: Fraction = 0.6  # β, the importance-sampling exponent; 1 corrects the bias fully
    priority_mix: Fraction = 0.9  # η, the weight of a sequence's largest TD error against its mean one

    # Learning
    update_every: Positive = 4.0  # environment steps per update
    gamma: Discount = 0.95  # γ, the discount factor
    tau: Fraction = 0.05  # τ, the Polyak averaging rate of the target critic
    alpha: Positive = 0.05  # α, the initial entropy temperature, for rewards scaled to a root mean square of 1
    auto_temperature: bool = True  # tune α so that the entropy stays near its target, -1 per dimension of a Box
    action_samples: Count = 1  # K, actions sampled for each expectation
    reparam: bool = True  # use the reparameterisation trick; otherwise the score-function (REINFORCE) gradient
    actor_lr: Positive = 5e-3  # learning rate of the actor's head
    critic_lr: Positive = 5e-3  # learning rate of the critic's heads
    rnn_lr: Positive = 3e-3  # learning rate of both recurrent encoders; lower it first if training is unstable
    alpha_lr: Positive = 3e-3  # learning rate of log α
    anneal_lr: bool = True  # anneal every learning rate to 0 over the second half of training
    max_grad_norm: Positive = 10.0  # each network's gradient is clipped to this norm

    # Sizes
    memory_units: Size = 32  # width of each encoder's layers and cell
    units: Size = 64  # width of the heads' two hidden layers

    # Discrete actions
    entropy_share: Fraction = 0.5  # the target entropy, as a share of the uniform policy's
    discrete_alpha: Positive = 0.5  # initial α, if it is tuned; a low one saturates the softmax before Q is learned

    def fitted_defaults(self) -> dict[str, Any]:
        return {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)}

    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit


# ---- The networks ----


def mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    sizes = [inputs] + [units] * layers
    hidden = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))


class Inputs(nn.Module):
    """x_t = [o_t, a_{t-1}, r_{t-1}], free of the environment's units. The reward is there only with --reward-input."""

    def __init__(self, space: gym.Space, actions: common.BoxActions | common.DiscreteActions, args: Args) -> None:
        super().__init__()
        self.kept = nn.Buffer(chosen_entries(space, args.obs_keep, "--obs-keep"), persistent=False)
        movable = actions.high > actions.low if isinstance(actions, common.BoxActions) else torch.tensor(True)
        self.movable = nn.Buffer(movable, persistent=False)
        self.obs_moments, self.reward_moments = Moments((len(self.kept),)), Moments(())
        self.obs_size, self.reward_input = len(self.kept), args.reward_input
        self.size = self.obs_size + actions.size + args.reward_input

    def track(self, row: Tensors) -> None:
        self.obs_moments.track(row["obs"])
        if row["step"] > 0 and row["reward"] != 0:  # so a rare reward keeps its size
            self.reward_moments.track(row["reward"])

    def scale(self, reward: Tensor) -> Tensor:
        """To a root mean square of 1. A shift would change which endings are worth reaching."""
        return reward / torch.hypot(self.reward_moments.mean, self.reward_moments.std())

    def forward(self, rows: Tensors) -> Tensor:
        parts = [self.obs_moments.standardise(rows["obs"]), rows["action"] * self.movable]
        if self.reward_input:
            parts.append(self.scale(rows["reward"])[..., None])

        x = torch.cat(parts, -1)
        bounded = x.clamp(-10, 10)
        return bounded + (x - bounded).asinh()  # a rare cue lies far out, and its size must still show


class Encoder(nn.Module):
    """z_t = [memory of x_0 .. x_t, features of o_t]. h_t is the state before x_t is read; an LSTM's is [h, c]."""

    def __init__(self, inputs: Inputs, args: Args) -> None:
        super().__init__()
        units, self.gain = args.memory_units, args.input_gain
        self.present = nn.Linear(inputs.obs_size, units)
        self.state_size = {"lstm": 2 * units, "gru": units, "none": 0}[args.cell]
        self.size = 2 * units if self.state_size else units
        if self.state_size:
            self.embed = nn.Linear(inputs.size, units)
            self.cell = nn.LSTM(units, units) if args.cell == "lstm" else nn.GRU(units, units)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """(steps, N, X), (N, H) -> (steps, N, Z), and the state after them"""
        present = self.present(x[..., : self.present.in_features]).relu()
        if not self.state_size:
            return present, state

        embedded = self.embed(self.gain * x).relu()
        if isinstance(self.cell, nn.LSTM):
            memory, (h, c) = self.cell(embedded, [part.contiguous() for part in state[None].chunk(2, -1)])
            after = torch.cat([h, c], -1)
        else:
            memory, after = self.cell(embedded, state[None])
        return torch.cat([memory, present], -1), after[0]


class Gaussian(nn.Module):
    """A squashed Gaussian policy: a = tanh u, with u ~ N(μ, σ²), and μ and σ from an MLP."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.net = mlp(inputs, units, 2, 2 * action_size)

    def mode(self, features: Tensor) -> Tensor:
        return self.net(features).chunk(2, -1)[0].tanh()

    def sample(self, features: Tensor, count: int = 1, reparam: bool = True) -> tuple[Tensor, Tensor]:
        """`count` actions and their log π. (..., Z) -> (count, ..., A), (count, ...)"""
        mean, log_std = self.net(features).chunk(2, -1)
        log_std = log_std.clamp(-5, 2)
        noise = torch.randn(count, *mean.shape, device=mean.device)
        u = mean + log_std.exp() * noise
        if not reparam:  # the action is then a constant, and the gradient reaches log π alone
            u = u.detach()
            noise = (u - mean) / log_std.exp()

        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u), without overflow
        return u.tanh(), (log_normal - log_slope).sum(-1)


class Categorical(nn.Module):
    """π(a) = softmax of an MLP's outputs. An action is a one-hot vector."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.net = mlp(inputs, units, 2, action_size)

    def mode(self, features: Tensor) -> Tensor:
        return one_hot_max(self.net(features))

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log π. (..., Z) -> (1, ..., A), (1, ...)"""
        log_probs = self.net(features).log_softmax(-1)[None]
        action = one_hot_max(log_probs - (-torch.rand_like(log_probs).log()).log())  # the Gumbel-max trick
        return action, (action * log_probs).sum(-1)

    def every_action(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each action in turn, and its log π. (..., Z) -> (A, ..., A), (A, ...)"""
        log_probs = self.net(features).log_softmax(-1)
        actions = torch.eye(log_probs.shape[-1], device=features.device).expand(*log_probs.shape, -1)
        return actions.movedim(-2, 0), log_probs.movedim(-1, 0)


def one_hot_max(scores: Tensor) -> Tensor:
    return F.one_hot(scores.argmax(-1), scores.shape[-1]).float()


class TwinQ(nn.Module):
    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(inputs + action_size, units, 2, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q_1 and Q_2. The features are shared by the action's leading axes. (..., Z), (..., A) -> (2, ...)"""
        inputs = torch.cat([features.expand(*action.shape[:-1], -1), action], -1)
        return torch.stack([net(inputs)[..., 0] for net in self.nets])


class DiscreteTwinQ(nn.Module):
    """One pass gives the values of all actions."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(inputs, units, 2, action_size) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q_1 and Q_2 of one action (..., A), or of every action in turn (A, ..., A)."""
        q = torch.stack([net(features) for net in self.nets])
        return (q * action).sum(-1) if action.ndim == features.ndim else q.movedim(-1, 1)


class Recurrent(nn.Module):
    """An encoder and a head. A candidate action enters the head alone, so the memory reads only what happened."""

    def __init__(self, head: type[nn.Module], inputs: Inputs, action_size: int, args: Args) -> None:
        super().__init__()
        self.encoder = Encoder(inputs, args)
        self.head: Any = head(self.encoder.size, action_size, args.units)


# ---- Burn-in, and the losses ----


def unroll(encoder: Encoder, x: Tensor, recorded: Tensor, burn_in: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """Features for a window's L + 1 inputs, and the state from which they began.

    x is (B + L + 1, N, X), and the last `burn_in` (N,) of its first B rows are real. `recorded` precedes those.
    """
    state = recorded.clone() if args.state_init == "stored" else torch.zeros_like(recorded)
    with torch.no_grad():
        for length in sorted(set(burn_in.tolist()) - {0}):  # one pass per length, as padding would move the state
            group = burn_in == length
            _, state[group] = encoder(x[args.burn_in - length : args.burn_in, group], state[group])
    return encoder(x[args.burn_in :], state)[0], state


def average(values: Tensor, mask: Tensor) -> Tensor:
    """⟨v⟩, the mean over the steps that are not padding."""
    return (values * mask).sum() / mask.sum()


def expectation(values: Tensor, probs: Tensor | None) -> Tensor:
    """E_π over the first axis: the mean of sampled actions' values, or exactly Σ_a π(a) v(a) over discrete ones."""
    return values.mean(0) if probs is None else (probs * values).sum(0)


def soft_target(
    reward: Tensor, terminal: Tensor, next_q: Tensor, next_bonus: Tensor, gamma: float, probs: Tensor | None = None
) -> Tensor:
    """TD target Y = r + γ (1 - terminal) E[min_i Q̄_i(z', a') - α log π(a')]. A time limit is not terminal.

    next_q is (2, K, L, N), and next_bonus, -α log π(a'), is (K, L, N).
    """
    return reward + gamma * ~terminal * expectation(next_q.amin(0) + next_bonus, probs)


def critic_loss(errors: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """Σ_i ⟨w ½ δ_i²⟩, for TD errors δ and importance weights w. (2, L, N), (N,), (L, N)"""
    return average(weight * 0.5 * errors.square().sum(0), mask)


def actor_loss(
    q: Tensor, log_prob: Tensor, alpha: Tensor, mask: Tensor, reparam: bool, probs: Tensor | None = None
) -> Tensor:
    """⟨α log π(ã) - min_i Q_i(z, ã)⟩, or a surrogate with the same expected gradient. (2, K, L, N), (K, L, N)"""
    cost = alpha * log_prob - q.amin(0)
    if not reparam and probs is None:
        others = (cost.sum(0) - cost) / max(len(cost) - 1, 1)  # the other samples' mean is a baseline without bias
        cost = log_prob * (cost - others).detach()
    return average(expectation(cost, probs), mask)


def window_priority(errors: Tensor, mask: Tensor, mix: float) -> Tensor:
    """p = η max |δ| + (1 - η) mean |δ|, over each window's real steps. (2, L, N) -> (N,)"""
    size = errors.abs().mean(0) * mask
    return mix * size.amax(0) + (1 - mix) * size.sum(0) / mask.sum(0) + 1e-6


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: θ̄ ← (1 - τ) θ̄ + τ θ"""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)


def updates_due(step: int, args: Args, since: int | None = None) -> int:
    """How many updates follow the environment steps up to this one: those after `since`, or else this one alone."""
    since = max(step - 1 if since is None else since, args.prefill)
    return max(0, math.floor(step / args.update_every) - math.floor(since / args.update_every))


# ---- One update ----


class SAC(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.actions = common.make_actions(action_space)
        self.inputs = Inputs(observation_space, self.actions, args)
        self.discrete, size = isinstance(self.actions, common.DiscreteActions), self.actions.size
        self.target_entropy = args.entropy_share * math.log(size) if self.discrete else -size

        actor, critic = (Categorical, DiscreteTwinQ) if self.discrete else (Gaussian, TwinQ)
        self.actor = Recurrent(actor, self.inputs, size, args)
        self.critic = Recurrent(critic, self.inputs, size, args)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        alpha = args.discrete_alpha if self.discrete and args.auto_temperature else args.alpha
        self.temperature = nn.ParameterDict({"log_alpha": torch.tensor(math.log(alpha))})
        self.to(device)

        def adam(*groups: tuple[nn.Module, float]) -> torch.optim.Adam:
            groups_at_rates = [{"params": part.parameters(), "lr": rate, "full_lr": rate} for part, rate in groups]
            return torch.optim.Adam(groups_at_rates, fused=True)

        self.optimizers = {
            "actor": adam((self.actor.head, args.actor_lr), (self.actor.encoder, args.rnn_lr)),
            "critic": adam((self.critic.head, args.critic_lr), (self.critic.encoder, args.rnn_lr)),
            "temperature": adam((self.temperature, args.alpha_lr)),
        }
        self.twin_q = torch.compile(critic.forward, disable=not args.compile)  # torch does not compile recurrent cells

    def update(self, batch: Tensors) -> tuple[Tensors, Tensor]:
        """Returns the metrics and the windows' new priorities. Of a window's L + 1 rows, [:-1] is now and [1:] next."""
        args, mask, log_alpha = self.args, batch["mask"], self.temperature["log_alpha"]
        alpha, x = log_alpha.detach().exp(), self.inputs(batch)
        action, reward, terminal = (batch[name][args.burn_in + 1 :] for name in ("action", "reward", "terminal"))

        actor_z, refreshed = unroll(self.actor.encoder, x, batch["actor_state"][0], batch["burn_in"], args)
        critic_z, _ = unroll(self.critic.encoder, x, batch["critic_state"][0], batch["burn_in"], args)
        if self.discrete:
            sampled, log_prob = self.actor.head.every_action(actor_z)
            probs, next_probs = log_prob[:, :-1].exp(), log_prob[:, 1:].exp()
        else:
            sampled, log_prob = self.actor.head.sample(actor_z, args.action_samples, args.reparam)
            probs = next_probs = None

        with torch.no_grad():
            target_z, _ = unroll(self.target.encoder, x, batch["critic_state"][0], batch["burn_in"], args)
            next_q = self.twin_q(self.target.head, target_z[1:], sampled[:, 1:])
            next_bonus = -alpha * log_prob[:, 1:]
            target = soft_target(self.inputs.scale(reward), terminal, next_q, next_bonus, args.gamma, next_probs)

        q = self.twin_q(self.critic.head, critic_z[:-1], action)
        metrics = self.descend("critic", critic_loss(q - target, batch["weight"], mask))
        follow(self.target, self.critic, args.tau)

        sampled_q = self.twin_q(self.critic.head, critic_z[:-1].detach(), sampled[:, :-1])
        metrics |= self.descend("actor", actor_loss(sampled_q, log_prob[:, :-1], alpha, mask, args.reparam, probs))

        entropy = -average(expectation(log_prob[:, :-1], probs).detach(), mask)
        if args.auto_temperature:
            metrics |= self.descend("temperature", log_alpha * (entropy - self.target_entropy))
            log_alpha.data.clamp_(-10, 2)

        metrics |= {
            "losses/q_mean": average(q.detach().mean(0), mask),
            "losses/alpha": alpha,
            "losses/entropy": entropy,
            "charts/smallest_weight": batch["weight"].min(),
            "charts/state_drift": (refreshed - batch["actor_state"][args.burn_in]).norm(dim=-1).mean(),
        }
        return metrics, window_priority(q.detach() - target, mask, args.priority_mix)

    def descend(self, name: str, loss: Tensor) -> Tensors:
        """One gradient step on one network. The gradient may pass through the others, but is not kept there."""
        optimizer = self.optimizers[name]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm, foreach=True)
        optimizer.step()
        return {f"losses/{name}": loss.detach(), f"losses/{name}_grad_norm": norm}

    def anneal(self, share: float) -> None:
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = share * group["full_lr"]

    def encoder_grad_norms(self) -> Tensors:
        """Of the last update, after clipping."""
        norms = {}
        for name, network in [("actor", self.actor), ("critic", self.critic)]:
            gradients = [p.grad for p in network.encoder.parameters() if p.grad is not None]
            norms[f"losses/{name}_encoder_grad_norm"] = nn.utils.get_total_norm(gradients)
        return norms


# ---- The replay buffer ----


class Replay:
    """A prioritized replay buffer. Row t is a time step: (o_t, a_{t-1}, r_{t-1}, terminal, t, and both states h_t).

    The environments add a row each in turn, so the rows of one lie `streams` apart.
    A window (a sequence) is indexed by its first trained row, and can be sampled while that row's priority is above 0.
    """

    def __init__(self, example: Tensors, args: Args) -> None:
        capacity, shortest = args.buffer_size, (args.burn_in + 2 * args.batch_length + 2) * args.num_envs
        require(
            args.stride <= args.batch_length,
            "--stride must not exceed --batch-length, or some steps would never be trained.",
        )
        require(capacity >= shortest, f"--buffer-size must be at least {shortest} with these windows and --num-envs.")
        row_bytes = sum(value.nbytes for value in example.values())
        common.require_memory(capacity * row_bytes, f"A replay of {capacity:,} rows", "Lower --buffer-size.")

        self.columns = {name: torch.empty(capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}
        self.capacity, self.count, self.streams, self.args = capacity, 0, args.num_envs, args
        self.tree, self.largest = SumTree(capacity), 1.0  # the tree holds p^ω

    def add(self, row: Tensors, ended: bool) -> None:
        args, step = self.args, int(row["step"])
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        spoilt = self.count + args.burn_in * self.streams  # this window's burn-in may just have been overwritten
        self.tree.set([spoilt % self.capacity], 0.0)

        # A window is complete once it has L steps, or its episode has ended.
        ages = range(1, args.batch_length + 1) if ended else [args.batch_length]
        complete = [self.count - age * self.streams for age in ages if age <= step and (step - age) % args.stride == 0]
        self.tree.set([start % self.capacity for start in complete], self.largest**args.priority_exponent)
        self.count += 1

    def newest(self, device: torch.device | str = "cpu") -> Tensors:
        index = torch.arange(self.count - self.streams, self.count) % self.capacity
        return {name: column[index].to(device) for name, column in self.columns.items()}

    def sample(self, windows: int, device: torch.device | str = "cpu") -> tuple[Tensors, Tensor]:
        """Windows sampled with P ∝ p^ω, and their slots. Importance weights are P^-β, over the batch's largest."""
        slots, shares = self.tree.sample(windows)
        weight = (shares / shares.min()).float() ** -self.args.importance_exponent
        return {name: value.to(device) for name, value in (self.gather(slots) | {"weight": weight}).items()}, slots

    def gather(self, slots: Tensor) -> Tensors:
        """Columns (B + L + 1, N, ...). Where an episode has fewer steps, nearby rows serve as padding."""
        args, newest = self.args, self.count - 1
        starts = newest - (newest - slots) % self.capacity
        burn_in = self.columns["step"][slots].clamp(max=args.burn_in)
        offsets = torch.arange(-args.burn_in, args.batch_length + 1)[:, None]
        offsets = offsets.clamp(min=-burn_in, max=(newest - starts) // self.streams)
        index = (starts + offsets * self.streams) % self.capacity
        batch = {name: column[index] for name, column in self.columns.items()}

        steps = batch["step"][args.burn_in :]
        same_episode = steps - steps[0] == torch.arange(args.batch_length + 1)[:, None]
        return batch | {"burn_in": burn_in, "mask": same_episode[1:].float()}

    def prioritise(self, slots: Tensor, priorities: Tensor) -> None:
        self.tree.set(slots, priorities.cpu().double() ** self.args.priority_exponent)
        self.largest = max(self.largest, priorities.max().item())

    def state_dict(self) -> dict[str, Any]:
        return {"levels": self.tree.levels, "largest": self.largest}  # the rows are saved apart

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.tree.levels, self.largest = saved["levels"], saved["largest"]


class SumTree:
    """Draws an index in proportion to its value. Each node sums 64 children, so a million values need four levels."""

    def __init__(self, size: int) -> None:
        self.levels: list[Tensor] = []  # the leaves come last
        while size > 1:
            size = math.ceil(size / 64)
            self.levels.insert(0, torch.zeros(size, 64, dtype=torch.float64))

    def empty(self) -> bool:
        return not self.levels[0].any()

    def set(self, index: Tensor | list[int], values: Tensor | float) -> None:
        nodes = torch.as_tensor(index, dtype=torch.long)
        for level in reversed(self.levels if len(nodes) else []):
            level.view(-1)[nodes] = values
            nodes = nodes // 64
            values = level[nodes].sum(-1)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Indices, with replacement, and their values."""
        nodes = torch.zeros(count, dtype=torch.long)
        for level in self.levels:
            nodes = 64 * nodes + torch.multinomial(level[nodes], 1)[:, 0]
        return nodes, self.levels[-1].view(-1)[nodes]


# ---- The loop ----


def learn(agent: SAC, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs, replay = common.Envs(env, args), Replay(blank_row(agent), args)
    run.initialise(agent, args.init, Moments)
    run.start(envs, agent, replay, priorities=replay, **agent.optimizers)

    while run.step < args.total_timesteps:
        if envs.ended.all():
            decision = blank_row(agent)
            envs.reset()
        else:
            decision = decide(agent, replay.newest(agent.device), "random" if run.step < args.prefill else "sample")
            envs.step(agent.actions.to_env(decision["action"]))

        for row, ended in zip(common.each_row(make_rows(agent, envs, decision)), envs.ended, strict=True):
            replay.add(row, ended)
            agent.inputs.track(row)

        previous, run.step = run.step, envs.total_steps
        run.log_episodes(envs)
        for _ in range(0 if replay.tree.empty() else updates_due(run.step, args, since=previous)):
            train_once(agent, replay, run)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()


def train_once(agent: SAC, replay: Replay, run: common.Run) -> None:
    args = agent.args
    if args.anneal_lr:
        agent.anneal(min(1, 2 * max(0, 1 - run.step / args.total_timesteps)))

    batch, slots = replay.sample(args.batch_size, agent.device)
    metrics, priorities = agent.update(batch)
    common.require_finite(metrics, run.step)
    replay.prioritise(slots, priorities)
    if run.due("losses", args.log_every):
        run.log(metrics | agent.encoder_grad_norms())


DECIDED = ("action", "actor_state", "critic_state")


@torch.no_grad()
def decide(agent: SAC, rows: Tensors, how: Literal["random", "sample", "mode"]) -> Tensors:
    """Each environment's action, and both states after reading its row. Random actions advance them too."""
    x = agent.inputs(rows)[None]
    features, actor_state = agent.actor.encoder(x, rows["actor_state"])
    _, critic_state = agent.critic.encoder(x, rows["critic_state"])

    if how == "random":
        action = 2 * torch.rand_like(rows["action"]) - 1
        action = one_hot_max(action) if agent.discrete else action
    else:
        action = agent.actor.head.mode(features) if how == "mode" else agent.actor.head.sample(features)[0]
    return {"action": action.view_as(rows["action"]), "actor_state": actor_state, "critic_state": critic_state}


def make_rows(agent: SAC, envs: common.Batch, decision: Tensors) -> Tensors:
    """Each environment's latest time step, with the decision that led to it. Nothing crosses a reset."""
    rows = {name: decision[name].cpu() * ~envs.first[:, None] for name in DECIDED}
    rows["obs"] = envs.vectors()[:, agent.inputs.kept.cpu()]
    rows["step"] = torch.tensor([len(env.actions) for env in envs])
    rows |= {"reward": envs.reward, "terminal": envs.terminated}
    return {name: value.to(agent.device) for name, value in rows.items()}


def blank_row(agent: SAC) -> Tensors:
    state = torch.zeros(agent.actor.encoder.state_size)
    row = {"obs": torch.zeros(agent.inputs.obs_size), "action": torch.zeros(agent.actions.size)}
    row |= {"reward": torch.tensor(0.0), "terminal": torch.tensor(False), "step": torch.tensor(0)}
    return row | {"actor_state": state, "critic_state": state}


def make_player(agent: SAC) -> common.Player:
    def act(envs: common.Batch, last: Tensors) -> tuple[Tensor, Tensors]:
        decision = decide(agent, make_rows(agent, envs, last), "sample" if agent.args.eval_sampled else "mode")
        return agent.actions.to_env(decision["action"]), decision

    return common.Player(act, {name: blank_row(agent)[name] for name in DECIDED}, alone=agent.args.eval_sampled)


# ---- Observations and actions: between the environment's units and the networks' ----


class Moments(nn.Module):
    """A running mean and variance (Welford's method). `pooled` shares one variance between all entries."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...], pooled: bool = False) -> None:
        super().__init__()
        self.pooled = pooled
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.zeros(shape))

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
        var = self.var.mean() if self.pooled else self.var
        return var.sqrt().maximum(1e-6 * self.mean.abs()).clamp(min=1e-12)  # never magnify rounding errors

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std()


def chosen_entries(space: gym.Space, entries: tuple[int, ...], flag: str) -> Tensor:
    """Indices into the flattened observation. None chosen means all."""
    size = common.vector_size(space)
    require(all(0 <= entry < size for entry in entries), f"{flag} takes entries from 0 to {size - 1} here.")
    return torch.tensor(entries or range(size))


class Policy(nn.Module):
    """What --export writes. Its state is [the encoder's, the last action, the last reward, 1 after the first step]."""

    def __init__(self, agent: SAC) -> None:
        super().__init__()
        self.inputs, self.actor, self.actions = agent.inputs, agent.actor, agent.actions
        self.sizes = [agent.actor.encoder.state_size, math.prod(agent.actions.shape), 1, 1]
        self.sampled = agent.args.eval_sampled

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        memory, last_action, last_reward, started = state.split(self.sizes)
        last_action = started * self.actions.from_flat(last_action)
        x = self.inputs({"obs": flat(obs)[self.inputs.kept], "action": last_action, "reward": last_reward[0]})

        features, memory = self.actor.encoder(x[None, None], memory[None])
        action = self.actor.head.sample(features)[0] if self.sampled else self.actor.head.mode(features)
        action = self.actions.to_env(action.flatten())
        return action, torch.cat([memory[0], action.flatten(), torch.zeros(1), torch.ones(1)])


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with make_env(args) as env:
            agent = run.build(SAC, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            run.finish(common.evaluate(make_player(agent), args))
        policy = Policy(agent)
        memory, action, _, _ = policy.sizes
        facts: dict[str, Any] = {"state_size": sum(policy.sizes), "last_action": [memory, memory + action]}
        if args.reward_input:
            facts["last_reward"] = memory + action
        return common.conclude(run, env, make_player(agent), policy, facts | agent.actions.facts)


if __name__ == "__main__":
    train(common.parse_args(Args))
