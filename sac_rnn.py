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
- With discrete actions, the discount starts low.

The file reads: networks, losses, update, replay buffer, acting, loop. Two variants, normalisation and export follow.
Shapes: N sequences (windows) of B burn-in and L trained steps, K action samples, or every discrete action;
X input, H state, Z features, A action.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, FromTask, Positive, Size, Whole, flat, require

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """Recurrent SAC. Rerun a command to resume its run."""

    env: str = "folio_envs:PendulumNoVelocity-v0"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 15_000  # training budget, in environment steps
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    eval_every: FromTask[Whole] = 5000  # steps between evaluations during training, which choose best.pt; 0 is none

    # Memory
    cell: Literal["lstm", "gru", "none"] = "lstm"  # the recurrent cell; none sees the current observation alone
    obs_keep: tuple[int, ...] = ()  # see only these entries of the flattened observation; by default all
    reward_input: bool = False  # also feed the previous reward to the RNN
    input_gain: Positive = 5.0  # multiplies the RNN's input, so that small changes show from the start

    # Replay buffer
    prefill: Whole = 1000  # steps of random actions before learning; by default at most 3/5 of the budget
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
    gamma: FromTask[Discount] = 0.95  # γ, the discount factor
    gamma_warmup: FromTask[Fraction] = 0.0  # the share of the budget over which the discount rises from 0.5 to γ
    tau: FromTask[Fraction] = 0.05  # τ, the Polyak averaging rate of the target critic
    alpha: Positive = 0.05  # α, the initial entropy temperature, for rewards scaled to a root mean square of 1
    auto_temperature: bool = True  # tune α so that the entropy stays near its target, -1 per dimension of a Box
    action_samples: Count = 1  # K, actions sampled for each expectation
    reparam: bool = True  # use the reparameterisation trick; otherwise the score-function (REINFORCE) gradient
    actor_lr: FromTask[Positive] = 5e-3  # learning rate of the actor's head
    critic_lr: FromTask[Positive] = 5e-3  # learning rate of the critic's heads
    rnn_lr: FromTask[Positive] = 3e-3  # learning rate of both recurrent encoders; lower it first if unstable
    alpha_lr: Positive = 3e-3  # learning rate of log α
    anneal_lr: bool = True  # anneal every learning rate to 0 over the second half of training
    max_grad_norm: Positive = 10.0  # each network's gradient is clipped to this norm

    # Sizes
    memory_units: Size = 32  # width of each encoder's layers and cell
    units: FromTask[Size] = 64  # width of the heads' two hidden layers

    # Discrete actions
    entropy_share: Fraction = 0.5  # the target entropy, as a share of the uniform policy's
    discrete_alpha: Positive = 0.5  # initial α, if it is tuned; a low one saturates the softmax before Q is learned

    def fitted_defaults(self) -> dict[str, Any]:
        own = {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)}
        return own | common.as_trained(self.init, "units", "input_gain")


def task_defaults(env: common.Recorder, args: Args) -> dict[str, Any]:
    """Long episodes need a longer horizon, whose values are less stable, and so slower learning."""
    episode = env.time_limit or 200
    size = common.count_numbers(env.observation_space) + common.count_numbers(env.action_space)
    budget = min(max(25 * episode * size, 15_000), 150_000)
    defaults: dict[str, Any] = {"total_timesteps": budget, "eval_every": max(5000, budget // 8)}
    if episode > 200:
        defaults |= {"gamma": 0.99, "tau": 0.02, "actor_lr": 1e-3, "critic_lr": 1e-3, "rnn_lr": 3e-4}
    if size > 8:
        defaults["units"] = 256
    if isinstance(env.action_space, gym.spaces.Discrete):
        defaults["gamma_warmup"] = 0.75
    return defaults


# ---- The networks ----


def mlp(inputs: int, units: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, units),
        nn.ReLU(),
        nn.Linear(units, units),
        nn.ReLU(),
        nn.Linear(units, outputs),
    )


class Inputs(nn.Module):
    """x_t = [o_t, a_{t-1}, r_{t-1}], free of the environment's units. The reward is there only with --reward-input."""

    def __init__(self, space: gym.Space, actions: common.BoxActions | common.DiscreteActions, args: Args) -> None:
        super().__init__()
        self.kept = nn.Buffer(chosen_entries(space, args.obs_keep, "--obs-keep"), persistent=False)
        self.obs_size = len(self.kept)
        self.obs_moments = Moments((self.obs_size,))
        self.reward_moments = Moments(())

        movable = torch.tensor(True)
        if isinstance(actions, common.BoxActions):
            movable = actions.high > actions.low  # a dimension whose bounds are equal is fed as 0
        self.movable = nn.Buffer(movable, persistent=False)

        self.reward_input = args.reward_input
        self.size = self.obs_size + actions.size
        if args.reward_input:
            self.size += 1

    def track(self, row: Tensors) -> None:
        self.obs_moments.track(row["obs"])
        if row["reward"] != 0:  # so a rare reward keeps its size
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
        units = args.memory_units
        self.gain = args.input_gain
        self.obs_size = inputs.obs_size
        self.present = nn.Linear(inputs.obs_size, units)
        if args.cell == "none":
            self.state_size = 0
            self.size = units
            return

        self.embed = nn.Linear(inputs.size, units)
        self.cell: nn.LSTM | nn.GRU
        if args.cell == "lstm":
            self.cell = nn.LSTM(units, units)
            self.state_size = 2 * units
        else:
            self.cell = nn.GRU(units, units)
            self.state_size = units
        self.size = 2 * units

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """The features of a sequence. (steps, N, X), (N, H) -> (steps, N, Z)"""
        if not self.state_size:
            return self.features(x, x[..., :0])
        if isinstance(self.cell, nn.LSTM):
            h, c = state[None].chunk(2, -1)
            memory, _ = self.cell(self.cell_input(x), (h.contiguous(), c.contiguous()))
        else:
            memory, _ = self.cell(self.cell_input(x), state[None])
        return self.features(x, memory)

    def advance(self, x: Tensor, state: Tensor) -> Tensor:
        """The state after one step, for which torch's cell is several times quicker than its layer. (N, X), (N, H)"""
        if not self.state_size:
            return state
        weights: Any = self.cell.all_weights[0]
        if isinstance(self.cell, nn.LSTM):
            return torch.cat(torch.lstm_cell(self.cell_input(x), state.chunk(2, -1), *weights), -1)
        return torch.gru_cell(self.cell_input(x), state, *weights)

    def cell_input(self, x: Tensor) -> Tensor:
        return self.embed(self.gain * x).relu()

    def features(self, x: Tensor, after: Tensor) -> Tensor:
        """z_t, from x_t and the state after it, of which an LSTM's c is left out."""
        present = self.present(x[..., : self.obs_size]).relu()
        return torch.cat([after[..., : present.shape[-1]], present], -1)


class Gaussian(nn.Module):
    """A squashed Gaussian policy: a = tanh u, with u ~ N(μ, σ²), and μ and σ from an MLP."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.net = mlp(inputs, units, 2 * action_size)

    def mode(self, features: Tensor) -> Tensor:
        mean, _ = self.net(features).chunk(2, -1)
        return mean.tanh()

    def sample(self, features: Tensor, shape: tuple[int, ...] = (), reparam: bool = True) -> tuple[Tensor, Tensor]:
        """Actions and their log π. (..., Z) -> (*shape, ..., A), (*shape, ...)"""
        mean, log_std = self.net(features).chunk(2, -1)
        log_std = log_std.clamp(-5, 2)
        noise = torch.randn(*shape, *mean.shape, device=mean.device)
        u = mean + log_std.exp() * noise
        if not reparam:  # the action is then a constant, and the gradient reaches log π alone
            u = u.detach()
            noise = (u - mean) / log_std.exp()

        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u), without overflow
        return u.tanh(), (log_normal - log_slope).sum(-1)


class TwinQ(nn.Module):
    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(inputs + action_size, units, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q_1 and Q_2. The features are shared by the action's leading axes. (..., Z), (..., A) -> (2, ...)"""
        inputs = torch.cat([features.expand(*action.shape[:-1], -1), action], -1)
        return torch.stack([net(inputs)[..., 0] for net in self.nets])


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
    state = recorded if args.state_init == "stored" else torch.zeros_like(recorded)
    with torch.no_grad():
        for row in range(args.burn_in):
            is_real = burn_in[:, None] >= args.burn_in - row  # padding must not move the state
            state = torch.where(is_real, encoder.advance(x[row], state), state)
    return encoder(x[args.burn_in :], state), state


def average(values: Tensor, mask: Tensor) -> Tensor:
    """⟨v⟩, the mean over the steps that are not padding."""
    return (values * mask).sum() / mask.sum()


def expectation(values: Tensor, probs: Tensor | None) -> Tensor:
    """E_π over the first axis: the mean of sampled actions' values, or exactly Σ_a π(a) v(a) over discrete ones."""
    if probs is None:
        return values.mean(0)
    return (probs * values).sum(0)


def soft_target(
    reward: Tensor, terminal: Tensor, next_q: Tensor, next_bonus: Tensor, gamma: Tensor, probs: Tensor | None = None
) -> Tensor:
    """TD target Y = r + γ (1 - terminal) E[min_i Q̄_i(z', a') - α log π(a')]. A time limit is not terminal.

    next_q is (2, K, L, N), and next_bonus, -α log π(a'), is (K, L, N).
    """
    next_value = expectation(next_q.amin(0) + next_bonus, probs)
    return reward + gamma * ~terminal * next_value


def critic_loss(errors: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """Σ_i ⟨w ½ δ_i²⟩, for TD errors δ and importance weights w. (2, L, N), (N,), (L, N)"""
    return average(weight * 0.5 * errors.square().sum(0), mask)


def actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor, mask: Tensor, probs: Tensor | None = None) -> Tensor:
    """⟨α log π(ã) - min_i Q_i(z, ã)⟩. (2, K, L, N), (K, L, N)"""
    return average(expectation(alpha * log_prob - q.amin(0), probs), mask)


def window_priority(errors: Tensor, mask: Tensor, mix: float) -> Tensor:
    """p = η max |δ| + (1 - η) mean |δ|, over each window's real steps. (2, L, N) -> (N,)"""
    size = errors.abs().mean(0) * mask
    return mix * size.amax(0) + (1 - mix) * size.sum(0) / mask.sum(0) + 1e-6  # above 0, so it can be sampled again


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: θ̄ ← (1 - τ) θ̄ + τ θ"""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)


# ---- One update ----


def adam(*parts: tuple[nn.Module, float]) -> torch.optim.Adam:
    """Each module has its own learning rate. "full_lr" keeps it while "lr" is annealed."""
    groups = [{"params": module.parameters(), "lr": rate, "full_lr": rate} for module, rate in parts]
    return torch.optim.Adam(groups, fused=True)


class SAC(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.gamma = nn.Buffer(torch.tensor(args.gamma), persistent=False)  # the loop may warm it up
        self.device = device
        self.actions = common.make_actions(action_space)
        self.inputs = Inputs(observation_space, self.actions, args)
        self.discrete = isinstance(self.actions, common.DiscreteActions)

        actor_head: type[nn.Module] = Gaussian
        critic_head: type[nn.Module] = TwinQ
        self.target_entropy = float(-self.actions.size)
        alpha = args.alpha
        if self.discrete:
            actor_head = Categorical
            critic_head = DiscreteTwinQ
            self.target_entropy = args.entropy_share * math.log(self.actions.size)
            if args.auto_temperature:
                alpha = args.discrete_alpha

        self.actor = Recurrent(actor_head, self.inputs, self.actions.size, args)
        self.critic = Recurrent(critic_head, self.inputs, self.actions.size, args)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.temperature = nn.ParameterDict({"log_alpha": torch.tensor(math.log(alpha))})
        self.to(device)

        self.optimizers = {
            "actor": adam((self.actor.head, args.actor_lr), (self.actor.encoder, args.rnn_lr)),
            "critic": adam((self.critic.head, args.critic_lr), (self.critic.encoder, args.rnn_lr)),
            "temperature": adam((self.temperature, args.alpha_lr)),
        }
        # twin_q(head, z, a) is head(z, a). --compile covers it alone, as torch does not compile recurrent cells.
        self.twin_q = torch.compile(critic_head.forward, disable=not args.compile)
        self.update = common.cuda_graph(self.update, args, device, self.optimizers.values())  # type: ignore

    def update(self, batch: Tensors) -> tuple[Tensors, Tensor]:
        """Returns the metrics and the windows' new priorities. Of a window's L + 1 rows, [:-1] is now and [1:] next."""
        args = self.args
        log_alpha = self.temperature["log_alpha"]
        alpha = log_alpha.detach().exp()

        next_rows = slice(args.burn_in + 1, None)  # a row holds the action and the reward that led to it
        action = batch["action"][next_rows]
        reward = self.inputs.scale(batch["reward"][next_rows])
        terminal = batch["terminal"][next_rows]
        mask = batch["mask"]

        # Burn in, and read the windows.
        x = self.inputs(batch)
        actor_z, refreshed = unroll(self.actor.encoder, x, batch["actor_state"][0], batch["burn_in"], args)
        critic_z, _ = unroll(self.critic.encoder, x, batch["critic_state"][0], batch["burn_in"], args)

        # The actions that the expectations run over.
        if self.discrete:
            candidates, log_prob = self.actor.head.every_action(actor_z)
            probs = log_prob[:, :-1].exp()
            next_probs = log_prob[:, 1:].exp()
        else:
            candidates, log_prob = self.actor.head.sample(actor_z, (args.action_samples,), args.reparam)
            probs = next_probs = None

        # The critics.
        with torch.no_grad():
            target_z, _ = unroll(self.target.encoder, x, batch["critic_state"][0], batch["burn_in"], args)
            next_q = self.twin_q(self.target.head, target_z[1:], candidates[:, 1:])
            next_bonus = -alpha * log_prob[:, 1:]
            target = soft_target(reward, terminal, next_q, next_bonus, self.gamma, next_probs)

        q = self.twin_q(self.critic.head, critic_z[:-1], action)
        metrics = self.descend("critic", critic_loss(q - target, batch["weight"], mask))
        follow(self.target, self.critic, args.tau)

        # The actor.
        candidate_q = self.twin_q(self.critic.head, critic_z[:-1].detach(), candidates[:, :-1])
        if args.reparam or self.discrete:
            loss = actor_loss(candidate_q, log_prob[:, :-1], alpha, mask, probs)
        else:
            loss = score_function_loss(candidate_q, log_prob[:, :-1], alpha, mask)
        metrics |= self.descend("actor", loss)

        # The temperature.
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
        norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
        optimizer.step()
        return {f"losses/{name}": loss.detach(), f"losses/{name}_grad_norm": norm}

    def anneal(self, share: float) -> None:
        """Set every learning rate to this share of its full value."""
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
        capacity = args.buffer_size
        shortest = (args.burn_in + 2 * args.batch_length + 2) * args.num_envs
        require(
            args.stride <= args.batch_length,
            "--stride must not exceed --batch-length, or some steps would never be trained.",
        )
        require(capacity >= shortest, f"--buffer-size must be at least {shortest} with these windows and --num-envs.")
        row_bytes = sum(value.nbytes for value in example.values())
        common.require_memory(capacity * row_bytes, f"A replay of {capacity:,} rows", "Lower --buffer-size.")

        self.args = args
        self.columns = {name: torch.empty(capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}
        self.capacity = capacity
        self.count = 0  # rows added so far; row number i lies in slot i % capacity
        self.streams = args.num_envs
        self.tree = SumTree(capacity)  # of p^ω, by slot
        self.largest = 1.0  # the largest p so far

    def add(self, row: Tensors, ended: bool) -> None:
        number = self.count
        for name, column in self.columns.items():
            column[number % self.capacity] = row[name]
        self.count += 1

        spoilt = number + self.args.burn_in * self.streams  # this window's burn-in may just have been overwritten
        if self.tree.values[spoilt % self.capacity] > 0:
            self.tree.set(spoilt % self.capacity, 0.0)

        # A window is complete once it has L steps, or its episode has ended.
        if ended:
            self.end_episode(number)
        else:
            self.admit_windows(number, [self.args.batch_length])

    def end_episode(self, last: int) -> None:
        """Row number `last` is its episode's last, so the windows that were waiting for more steps are complete."""
        self.admit_windows(last, range(1, self.args.batch_length + 1))

    def truncate(self, stream: int) -> None:
        """End an environment's episode at its newest row, which bootstraps. One that has ended stays as it is."""
        if self.count:
            self.end_episode(self.count - self.streams + stream)

    def admit_windows(self, last: int, lengths: Iterable[int]) -> None:
        """Of the windows of these lengths that end at row number `last`, each new one gets the largest priority."""
        last_step = int(self.columns["step"][last % self.capacity])
        for length in lengths:
            first_step = last_step - length
            slot = (last - length * self.streams) % self.capacity
            starts_window = first_step >= 0 and first_step % self.args.stride == 0
            if starts_window and self.tree.values[slot] == 0:
                self.tree.set(slot, self.largest**self.args.priority_exponent)

    def newest(self, device: torch.device | str = "cpu") -> Tensors:
        """Each environment's latest row."""
        index = torch.arange(self.count - self.streams, self.count) % self.capacity
        return {name: column[index].to(device) for name, column in self.columns.items()}

    def sample(self, windows: int, device: torch.device | str = "cpu") -> tuple[Tensors, Tensor]:
        """Windows sampled with P ∝ p^ω, and their slots. Importance weights are P^-β, over the batch's largest."""
        slots, shares = self.tree.sample(windows)
        batch = self.gather(slots)
        batch["weight"] = (shares / shares.min()).float() ** -self.args.importance_exponent
        return {name: value.to(device) for name, value in batch.items()}, slots

    def gather(self, slots: Tensor) -> Tensors:
        """Columns (B + L + 1, N, ...). Where an episode has fewer steps, nearby rows serve as padding."""
        args = self.args
        newest = self.count - 1
        starts = newest - (newest - slots) % self.capacity  # as row numbers
        burn_in = self.columns["step"][slots].clamp(max=args.burn_in)  # shorter near an episode's start
        rows_after = (newest - starts) // self.streams

        offsets = torch.arange(-args.burn_in, args.batch_length + 1)[:, None]
        offsets = offsets.clamp(min=-burn_in, max=rows_after)
        index = (starts + offsets * self.streams) % self.capacity
        batch = {name: column[index] for name, column in self.columns.items()}

        # Every episode counts its steps from 0, so a later one's rows are out of step, however this one ended.
        steps = batch["step"][args.burn_in :]
        same_episode = steps - steps[0] == torch.arange(args.batch_length + 1)[:, None]
        return batch | {"burn_in": burn_in, "mask": same_episode[1:].float()}

    def prioritise(self, slots: Tensor, priorities: Tensor) -> None:
        self.tree.set(slots, priorities.cpu().double() ** self.args.priority_exponent)
        self.largest = max(self.largest, priorities.max().item())

    def state_dict(self) -> dict[str, Any]:
        return {"levels": self.tree.levels, "largest": self.largest}  # the rows are saved apart

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.tree.levels = saved["levels"]
        self.largest = saved["largest"]


class SumTree:
    """Draws an index in proportion to its value. Each node sums 64 children, so a million values need four levels."""

    def __init__(self, size: int) -> None:
        self.levels: list[Tensor] = []  # the leaves come last
        while size > 1:
            size = math.ceil(size / 64)
            self.levels.insert(0, torch.zeros(size, 64, dtype=torch.float64))

    @property
    def values(self) -> Tensor:
        return self.levels[-1].view(-1)

    def empty(self) -> bool:
        return not self.levels[0].any()

    def set(self, index: Tensor | int, values: Tensor | float) -> None:
        for level in reversed(self.levels):
            level.view(-1)[index] = values
            index = index // 64
            values = level[index].sum(-1)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Indices, with replacement, and their values."""
        nodes = torch.zeros(count, dtype=torch.long)
        for level in self.levels:
            children = torch.multinomial(level[nodes], 1)[:, 0]
            nodes = 64 * nodes + children
        return nodes, self.values[nodes]


# ---- Acting ----


def blank_decision(agent: SAC) -> Tensors:
    """What precedes an episode's first observation."""
    return {
        "action": torch.zeros(agent.actions.size),
        "actor_state": torch.zeros(agent.actor.encoder.state_size),
        "critic_state": torch.zeros(agent.critic.encoder.state_size),
    }


def blank_row(agent: SAC) -> Tensors:
    """An episode's first row, but for its observation."""
    return blank_decision(agent) | {
        "obs": torch.zeros(agent.inputs.obs_size),
        "reward": torch.tensor(0.0),
        "terminal": torch.tensor(False),
        "step": torch.tensor(0),
    }


@torch.inference_mode()
def decide(agent: SAC, rows: Tensors, how: Literal["random", "sample", "mode"]) -> Tensors:
    """Each environment's action, and both states after reading its row. Random actions advance them too."""
    x = agent.inputs(rows)
    actor_state = agent.actor.encoder.advance(x, rows["actor_state"])
    critic_state = agent.critic.encoder.advance(x, rows["critic_state"])
    features = agent.actor.encoder.features(x, actor_state)

    if how == "random":
        action = 2 * torch.rand_like(rows["action"]) - 1
        if agent.discrete:
            action = one_hot_max(action)
    elif how == "sample":
        action, _ = agent.actor.head.sample(features)
    else:
        action = agent.actor.head.mode(features)
    return {"action": action, "actor_state": actor_state, "critic_state": critic_state}


def make_rows(agent: SAC, envs: common.Batch, decision: Tensors) -> Tensors:
    """Each environment's latest time step, with the decision that led to it. Nothing crosses a reset."""
    rows = {name: torch.where(envs.first[:, None], 0.0, value.cpu()) for name, value in decision.items()}
    rows |= {
        "obs": envs.vectors()[:, agent.inputs.kept.cpu()],
        "reward": envs.reward,
        "terminal": envs.terminated,
        "step": torch.tensor([len(env.actions) for env in envs]),
    }
    return {name: value.to(agent.device) for name, value in rows.items()}


def make_player(agent: SAC) -> common.Player:
    """The policy as evaluation runs it. Its state is its last decision."""
    sampled = agent.args.eval_sampled

    def act(envs: common.Batch, last: Tensors) -> tuple[Tensor, Tensors]:
        decision = decide(agent, make_rows(agent, envs, last), "sample" if sampled else "mode")
        return agent.actions.to_env(decision["action"]), decision

    return common.Player(act, blank_decision(agent), alone=sampled)


# ---- The loop ----


def learn(agent: SAC, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    replay = Replay(blank_row(agent), args)
    fixed = [] if args.auto_temperature else [agent.temperature["log_alpha"]]  # then --alpha sets it, not --init
    run.initialise(agent, args.init, statistics=Moments, keep=fixed)
    run.start(envs, agent, replay, priorities=replay, **agent.optimizers)
    for stream, ended in enumerate(envs.ended):
        if ended:  # as is an episode that resuming could not repeat
            replay.truncate(stream)

    while run.step < args.total_timesteps:
        if envs.ended.all():
            decision = blank_decision(agent)
            envs.reset()
        else:
            decision = decide(agent, replay.newest(agent.device), "random" if run.step < args.prefill else "sample")
            envs.step(agent.actions.to_env(decision["action"]))  # or reset, where an episode has ended
            decision["action"] = envs.executed(decision["action"], agent.actions.from_env)

        rows = make_rows(agent, envs, decision)
        for row, ended in zip(common.each_row(rows), envs.ended, strict=True):
            replay.add(row, ended)
            agent.inputs.track(row)

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        if not replay.tree.empty():
            for _ in range(updates_due(previous, run.step, args)):
                train_once(agent, replay, run)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()

    if not run.result and not agent.optimizers["critic"].state:
        common.say("This run made no update, so its weights are the initial ones. Raise --total-timesteps.")


def updates_due(previous: int, step: int, args: Args) -> int:
    """How many updates follow the environment steps after `previous`, up to `step`. The prefill earns none."""
    previous = max(previous, args.prefill)
    return max(0, math.floor(step / args.update_every) - math.floor(previous / args.update_every))


def discount_at(step: int, args: Args) -> float:
    """The horizon 1 / (1 - γ) grows geometrically from 2 steps. Near rewards thus teach the memory before far ones."""
    warmup = args.gamma_warmup * args.total_timesteps
    if step >= warmup or args.gamma <= 0.5:
        return args.gamma
    return 1 - 0.5 * (2 * (1 - args.gamma)) ** (step / warmup)


def train_once(agent: SAC, replay: Replay, run: common.Run) -> None:
    args = agent.args
    agent.gamma.fill_(discount_at(run.step, args))
    if args.anneal_lr:
        remaining = max(0, 1 - run.step / args.total_timesteps)
        agent.anneal(min(1, 2 * remaining))

    batch, slots = replay.sample(args.batch_size, agent.device)
    metrics, priorities = agent.update(batch)
    common.require_finite(metrics, run.step)
    replay.prioritise(slots, priorities)
    if run.due("losses", args.log_every):
        run.log(metrics | agent.encoder_grad_norms())


# ---- A variant: discrete actions ----


class Categorical(nn.Module):
    """π(a) = softmax of an MLP's outputs. An action is a one-hot vector."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.net = mlp(inputs, units, action_size)

    def mode(self, features: Tensor) -> Tensor:
        return one_hot_max(self.net(features))

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log π, by the Gumbel-max trick. (..., Z) -> (..., A), (...)"""
        log_probs = self.net(features).log_softmax(-1)
        gumbel_noise = -(-torch.rand_like(log_probs).log()).log()
        action = one_hot_max(log_probs + gumbel_noise)
        return action, (action * log_probs).sum(-1)

    def every_action(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each action in turn, and its log π. (..., Z) -> (A, ..., A), (A, ...)"""
        log_probs = self.net(features).log_softmax(-1)
        actions = torch.eye(log_probs.shape[-1], device=features.device).expand(*log_probs.shape, -1)
        return actions.movedim(-2, 0), log_probs.movedim(-1, 0)


def one_hot_max(scores: Tensor) -> Tensor:
    return F.one_hot(scores.argmax(-1), scores.shape[-1]).float()


class DiscreteTwinQ(nn.Module):
    """One pass gives the values of all actions."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(inputs, units, action_size) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q_1 and Q_2 of one action (..., A), or of every action in turn (A, ..., A)."""
        q = torch.stack([net(features) for net in self.nets])  # (2, ..., A)
        every_action = action.ndim > features.ndim
        if every_action:
            return q.movedim(-1, 1)
        return (q * action).sum(-1)


# ---- A variant: the score-function (REINFORCE) gradient, for --no-reparam ----


def score_function_loss(q: Tensor, log_prob: Tensor, alpha: Tensor, mask: Tensor) -> Tensor:
    """A surrogate with the expected gradient of `actor_loss`, for actions that carry none. (2, K, L, N), (K, L, N)"""
    cost = alpha * log_prob - q.amin(0)
    others = (cost.sum(0) - cost) / max(len(cost) - 1, 1)  # the other samples' mean is a baseline without bias
    surrogate = log_prob * (cost - others).detach()
    return average(surrogate.mean(0), mask)


# ---- Normalisation, and the exported policy ----


class Moments(nn.Module):
    """A running mean and variance (Welford's method)."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.zeros(shape))

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.var.sqrt() <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = not constant.all()
        if self.inherited:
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
        return self.var.sqrt().maximum(1e-6 * self.mean.abs()).clamp(min=1e-12)  # never magnify rounding errors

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
        self.inputs = agent.inputs
        self.actor = agent.actor
        self.actions = agent.actions
        self.sampled = agent.args.eval_sampled
        self.sizes = [agent.actor.encoder.state_size, agent.actions.env_size, 1, 1]

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        memory, last_action, last_reward, started = state.split(self.sizes)
        row = {
            "obs": flat(obs)[self.inputs.kept],
            "action": started * self.actions.from_flat(last_action),
            "reward": last_reward[0],
        }
        x = self.inputs(row)[None]  # a batch of one
        memory = self.actor.encoder.advance(x, memory[None])
        features = self.actor.encoder.features(x, memory)

        if self.sampled:
            action, _ = self.actor.head.sample(features)
        else:
            action = self.actor.head.mode(features)
        action = self.actions.to_env(action.flatten())
        return action, torch.cat([memory[0], action.flatten(), torch.zeros(1), torch.ones(1)])

    def facts(self) -> dict[str, Any]:
        """For policy.json: the actions, and where in the state a caller may write."""
        memory_size, action_size, _, _ = self.sizes
        action_end = memory_size + action_size
        facts: dict[str, Any] = {"state_size": sum(self.sizes), "last_action": [memory_size, action_end]}
        if self.inputs.reward_input:
            facts["last_reward"] = action_end
        return facts | self.actions.facts


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
            agent = run.build(SAC, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            run.finish(common.evaluate(make_player(agent), args))
        policy = Policy(agent)
        return common.conclude(run, env, make_player(agent), policy, policy.facts())


if __name__ == "__main__":
    train(common.parse_args(Args))
