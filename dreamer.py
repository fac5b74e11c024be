"""Dreamer: model-based RL that learns a latent world model, and trains an actor and a critic on imagined rollouts.

    python dreamer.py                                          # Pendulum, on a laptop's CPU
    python dreamer.py --env my_module:MyEnv-v0 --total-timesteps 50000

Paper: Hafner et al., Dream to Control: Learning Behaviors by Latent Imagination, ICLR 2020,
https://arxiv.org/abs/1912.01603. Departures from it (docs/dreamer.md has the reasons):
- Observations and rewards are standardised, so that no setting depends on their units.
- Small networks, ReLU, and padded convolutions that take any image size. `--preset paper` has the paper's sizes.
- While every reward is the same, the agent acts at random and holds its actions, to find something to learn.
- Most sequences continue those of the last batch, and the learning rates are annealed to 0.
- Imagined rollouts start from every second replayed state, which halves their cost.
- Where episodes terminate, a pathwise actor's values are capped at the best reward for ever.
- An entropy bonus, and REINFORCE for discrete actions, both as in DreamerV2.
- A state's value counts the rewards after it, and free nats apply per step, both as in DreamerV3.

The file reads: world model, behaviour, update, variants from SAC, loop. Encoders and the replay buffer follow.
examples/plain_loop.py trains this agent from a plain Gymnasium loop.
Shapes: L sequence length, B batch size, H horizon, N rollouts, S state, E embedding, A action.
`sg` is stop-gradient.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, FromTask, LayersOr0, NonNegative, Positive, Size, Whole, require

Tensors = dict[str, Tensor]
FULL_RATE_UPDATES = 2000  # before annealing begins, since a short run needs all of its speed


@dataclass
class Args(common.RunArgs):
    """Dreamer (V1). Rerun a command to resume its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 6000  # training budget, in environment steps
    eval_every: FromTask[Whole] = 2000  # steps between evaluations during training, which choose best.pt; 0 is none
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    preset: Literal["paper"] | None = None  # the paper's sizes and hyperparameters; other flags override it
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it

    # Observations and actions
    action_repeat: FromTask[Count] = 1  # environment steps per decision
    action_low: tuple[float, ...] = ()  # narrower lower bounds, one per action dimension
    action_high: tuple[float, ...] = ()  # narrower upper bounds; equal bounds fix a dimension
    pixels: bool = False  # learn from rendered frames instead of the observation
    image_size: Size = 32  # longer image sides are shrunk to this
    grayscale: bool = False  # convert images to grayscale, by averaging their channels
    scale_by_bounds: bool = True  # an image's scale is that of its declared bounds; without this, uint8's is 0 to 255

    # Replay buffer
    prefill: Whole = 500  # steps of random actions before learning starts
    seek_signal: bool = True  # after them, act at random with held actions until a reward varies or an episode ends
    update_every: FromTask[Positive] = 4.0  # environment steps per gradient update
    buffer_size: Count = 500_000  # capacity of the replay buffer, in time steps
    batch_size: Count = 16  # B, sequences per batch
    batch_length: Count = 16  # L, time steps per sequence
    carry_on: Discount = 0.75  # probability that a sequence continues one of the last batch, from its last state

    # Network sizes
    deter_size: FromTask[Size] = 64  # size of the deterministic state h, and of the RSSM's hidden layers
    stoch_size: Size = 16  # size of the stochastic state z
    units: FromTask[Size] = 64  # width of every other hidden layer
    cnn_depth: Size = 8  # channels of the first convolution; each later one doubles them
    reward_layers: LayersOr0 = 2  # hidden layers of the reward head
    continue_layers: LayersOr0 = 2  # hidden layers of the continue head
    actor_layers: LayersOr0 = 2  # hidden layers of the actor
    critic_layers: LayersOr0 = 2  # hidden layers of a critic

    # Learning the world model
    model_lr: Positive = 2e-3  # learning rate of the world model
    vector_scale: NonNegative = 10.0  # weight of a vector's reconstruction loss, summed over its entries
    image_scale: FromTask[NonNegative] = 200.0  # weight of an image's reconstruction loss, averaged over its pixels
    reward_scale: NonNegative = 10.0  # weight of the reward's squared error
    continue_head: bool = True  # predict termination; without it, imagined episodes never end
    continue_scale: NonNegative = 10.0  # weight of the continue head's cross-entropy
    kl_scale: NonNegative = 0.1  # weight of KL(posterior ‖ prior)
    free_nats: NonNegative = 1.0  # free nats: a time step's KL is not penalised below this
    max_grad_norm: Positive = 100.0  # maximum norm for gradient clipping
    anneal_lr: bool = True  # after 2,000 updates, anneal the networks' learning rates to 0 at the end of the budget

    # Learning the actor and the critic
    horizon: Count = 10  # H, the imagination horizon: steps in an imagined rollout
    dream_every: Count = 2  # start an imagined rollout from every Nth state of a sequence
    gamma: FromTask[Discount] = 0.98  # γ, the discount factor per decision
    lam: Fraction = 0.95  # λ of the λ-return; 0 bootstraps after one step, 1 only at the horizon
    actor_lr: Positive = 1e-3  # learning rate of the actor
    critic_lr: Positive = 1e-3  # learning rate of the critics and the temperature
    init_std: Positive = 0.7  # initial standard deviation of the continuous actor
    action_noise: NonNegative = 0.3  # σ of the Gaussian exploration noise on continuous actions
    entropy_bonus: FromTask[NonNegative] = 0.03  # η, weight of the entropy bonus in the actor's objective

    # Variants from soft actor-critic (SAC), all off by default
    temperature: NonNegative = 0.0  # entropy temperature α, as in SAC; above 0 it replaces the noise and the bonus
    auto_temperature: bool = False  # learn α, from --temperature or else 1; continuous actions only
    twin_critics: bool = False  # train two critics, and use the minimum of their values
    target_critic_every: Whole = 0  # updates between copies to the critics' target networks; 0 uses none

    @property
    def soft(self) -> bool:
        return self.temperature > 0 or self.auto_temperature

    @property
    def has_variants(self) -> bool:
        return self.soft or self.twin_critics or self.target_critic_every > 0

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(self.action_repeat, pixels=self.pixels)

    def fitted_defaults(self) -> dict[str, Any]:
        defaults = common.protocol_defaults(self) | common.as_trained(self.init, "scale_by_bounds", "action_repeat")
        if not self.preset:
            defaults |= common.as_trained(self.init, "deter_size", "units", scripts=("dreamer", "planet"))
        return defaults | {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)}


PAPER: dict[str, Any] = {
    "action_repeat": 2, "image_size": 64, "prefill": 5000, "update_every": 10.0, "batch_size": 50, "batch_length": 50,
    "deter_size": 200, "stoch_size": 30, "units": 400, "cnn_depth": 32,
    "reward_layers": 2, "continue_layers": 3, "actor_layers": 4, "critic_layers": 3,
    "model_lr": 6e-4, "vector_scale": 1.0, "image_scale": 200.0, "reward_scale": 1.0, "kl_scale": 1.0, "free_nats": 3.0,
    "horizon": 15, "dream_every": 1, "gamma": 0.99, "actor_lr": 8e-5, "critic_lr": 8e-5,
    "init_std": 5.0, "entropy_bonus": 0.0, "seek_signal": False, "carry_on": 0.0, "anneal_lr": False,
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


def has_camera(space: gym.Space) -> bool:
    """In an image with a side under 32 pixels, such as a grid of cells, each pixel matters."""
    images = [entry for entry in common.by_name(space).values() if isinstance(entry, Box) and common.is_image(entry)]
    return any(min(common.as_frames(torch.empty(image.shape)).shape[2:]) >= 32 for image in images)


def task_defaults(env: common.Recorder, args: Args) -> dict[str, Any]:
    """The budget grows with an episode's length and with the sizes of the spaces. So does the discount's horizon."""
    episode = env.time_limit or 1000  # decisions
    size = min(common.count_numbers(env.observation_space) + common.count_numbers(env.action_space), 20)
    repeat = action_repeat_for(env, args)
    budget = min(max(15 * episode * size // 2, 6000), 100_000) * repeat
    saturates = repeat > 1 and isinstance(env.action_space, Box)  # a held action does more, and its tanh flattens
    defaults = {
        "total_timesteps": budget,
        "eval_every": max(2000, budget // 10),
        "action_repeat": repeat,
        "update_every": 4.0 * repeat,
        "gamma": 0.98 if episode / repeat <= 250 else 0.99,
        "entropy_bonus": 0.15 if saturates else 0.03,
    }
    if has_camera(env.observation_space):  # or the posterior fills with detail that the prior cannot predict
        defaults |= {"image_scale": 20.0, "deter_size": 128, "units": 128}
    return defaults


# ---- The world model ----


class Output(nn.Linear):
    """Outputs float32 at any --precision: bf16 has too few digits for a KL or a sum of returns."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).float()


def mlp(inputs: int, units: int, layers: int, outputs: int) -> nn.Sequential:
    sizes = [inputs] + [units] * layers
    hidden: list[nn.Module] = []
    for size, next_size in pairwise(sizes):
        hidden += [nn.Linear(size, next_size), nn.ReLU(inplace=True)]
    return nn.Sequential(*hidden, Output(sizes[-1], outputs))


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor

    def sample(self) -> Tensor:
        """Reparameterised, so gradients reach the mean and the std."""
        return torch.addcmul(self.mean, self.std, torch.randn_like(self.mean))

    def log_prob(self, x: Tensor) -> Tensor:
        return (-0.5 * ((x - self.mean) / self.std).square() - self.std.log() - 0.5 * math.log(math.tau)).sum(-1)


def kl_divergence(q: Gaussian, p: Gaussian) -> Tensor:
    """KL(q ‖ p) = Σ log(σ_p / σ_q) + (σ_q² + (μ_q - μ_p)²) / 2σ_p² - ½, over the last axis."""
    spread = (q.std.square() + (q.mean - p.mean).square()) / (2 * p.std.square())
    return ((p.std / q.std).log() + spread - 0.5).sum(-1)


class RSSM(nn.Module):
    """The recurrent state-space model. A latent state s = [h, z] has a deterministic and a stochastic part."""

    def __init__(self, embed_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        h = args.deter_size
        z = args.stoch_size
        self.sizes = [h, z]
        self.input = nn.Linear(z + action_size, h)
        self.gru = nn.GRUCell(h, h)
        self.prior_net = mlp(h, h, 1, 2 * z)
        self.posterior_net = mlp(h + embed_size, h, 1, 2 * z)

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        """h_t = GRU([z_{t-1}, a_{t-1}], h_{t-1})"""
        h, z = state.split(self.sizes, -1)
        return self.gru(F.relu(self.input(torch.cat([z, action], -1))), h)

    def prior(self, h: Tensor) -> Gaussian:
        """p(z_t | h_t): the transition model's prediction, before o_t is seen."""
        mean, raw_std = self.prior_net(h).chunk(2, -1)
        return Gaussian(mean, F.softplus(raw_std) + 0.1)

    def posterior(self, h: Tensor, embed: Tensor) -> Gaussian:
        """q(z_t | h_t, o_t): the filtering posterior, after o_t is seen."""
        mean, raw_std = self.posterior_net(torch.cat([h, embed], -1)).chunk(2, -1)
        return Gaussian(mean, F.softplus(raw_std) + 0.1)

    def imagine_step(self, state: Tensor, action: Tensor, sample: bool = True) -> Tensor:
        h = self.advance(state, action)
        if sample:
            z = self.prior(h).sample()
        else:
            z, _ = self.prior_net(h).chunk(2, -1)  # the mean, without computing σ
        return torch.cat([h, z], -1)

    def observe_step(self, state: Tensor, action: Tensor, embed: Tensor, first: Tensor, sample: bool = True) -> Tensor:
        carry = ~first[..., None]  # h, z and the action are all zeroed at an episode's start
        h = self.advance(state * carry, action * carry)
        posterior = self.posterior(h, embed)
        return torch.cat([h, posterior.sample() if sample else posterior.mean], -1)

    def observe(
        self, actions: Tensor, embeds: Tensor, firsts: Tensor, sample: bool = True, before: Tensor | None = None
    ) -> Tensor:
        """Filter a batch of sequences, from the states `before` them. (L, B, A), (L, B, E), (L, B) -> (L, B, S)"""
        state = embeds.new_zeros(embeds.shape[1], sum(self.sizes)) if before is None else before
        states = []
        for action, embed, first in zip(actions, embeds, firsts, strict=True):
            state = self.observe_step(state, action, embed, first, sample)
            states.append(state)
        return torch.stack(states)


class WorldModel(nn.Module):
    """The RSSM, with an observation encoder and decoder, a reward head and a continue head."""

    def __init__(self, observation_space: gym.Space, action_size: int, args: Args) -> None:
        super().__init__()
        self.state_size = args.deter_size + args.stoch_size
        self.observations = Observations(observation_space, self.state_size, args)
        self.rssm = RSSM(self.observations.embed_size, action_size, args)
        self.reward_head = mlp(self.state_size, args.units, args.reward_layers, 1)
        self.continue_head = mlp(self.state_size, args.units, args.continue_layers, 1) if args.continue_head else None
        self.reward_moments = RewardMoments()
        self.seen_terminal = nn.Buffer(torch.tensor(False))

    def track(self, row: Tensors) -> None:
        """Add a time step to the running statistics that standardise observations and rewards."""
        self.observations.track(row)
        if not row["first"]:
            self.reward_moments.track(row["reward"])
        if row["terminal"] and self.continue_head is not None:
            self.seen_terminal.fill_(True)

    def has_signal(self) -> bool:
        """Until a reward has varied or an episode has terminated, every policy has the same value."""
        return bool(self.seen_terminal or self.reward_moments.var > 0)

    def reward_units(self) -> tuple[Tensor, Tensor]:
        """(scale, offset) from the standardised reward to the agent's, whose root mean square is 1.

        The mean matters only where episodes can end; elsewhere it would bury the signal under a constant.
        """
        centre, unit = self.reward_moments.units()
        centre = centre * self.seen_terminal
        rms = torch.hypot(unit, centre)
        return unit / rms, centre / rms

    def reward(self, state: Tensor) -> Tensor:
        scale, offset = self.reward_units()
        return scale * self.reward_head(state).squeeze(-1) + offset

    def continues(self, state: Tensor) -> Tensor:
        """c, the probability that the episode does not terminate at this state."""
        if self.continue_head is None:
            return state.new_ones(state.shape[:-1])
        return self.continue_head(state).squeeze(-1).sigmoid()


def model_loss(
    model: WorldModel, batch: Tensors, args: Args, before: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensors]:
    """The negative ELBO: β_o ½|ô - o|² + β_r ½(r̂ - r)² + β_c BCE(ĉ, 1 - terminal) + β_kl max(KL(q ‖ p), free nats).

    Returns its mean over (L, B), the posterior states (L, B, S) and metrics.
    """
    embeds = model.observations.encode(batch)
    states = model.rssm.observe(batch["action"], embeds, batch["first"], before=before)
    h = states[..., : args.deter_size]
    kl = kl_divergence(model.rssm.posterior(h, embeds), model.rssm.prior(h))

    observation_loss = model.observations.loss(states, batch)

    reward_error = model.reward_head(states).squeeze(-1) - model.reward_moments.standardise(batch["reward"])
    reward_loss = 0.5 * reward_error.square() * ~batch["first"]  # a first step's action is unseen

    continue_loss = torch.zeros_like(kl)
    if model.continue_head is not None:
        logits = model.continue_head(states).squeeze(-1)
        continue_loss = F.binary_cross_entropy_with_logits(logits, (~batch["terminal"]).float(), reduction="none")

    loss = (
        observation_loss
        + args.reward_scale * reward_loss
        + args.continue_scale * continue_loss
        + args.kl_scale * kl.clamp(min=args.free_nats)
    )
    terms = {"observation": observation_loss, "reward": reward_loss, "continue": continue_loss, "kl": kl}
    return loss.mean(), states, {f"losses/{name}": term.mean() for name, term in terms.items()}


def open_loop(model: WorldModel, batch: Tensors, context: int) -> Tensor:
    """Open-loop prediction: filter `context` time steps, then predict the rest from the actions alone. (L, B, S)"""
    seen = {name: column[:context] for name, column in batch.items()}
    embeds = model.observations.encode(seen)
    states = list(model.rssm.observe(seen["action"], embeds, seen["first"], sample=False))
    for action in batch["action"][context:]:
        states.append(model.rssm.imagine_step(states[-1], action, sample=False))
    return torch.stack(states)


@torch.no_grad()
def open_loop_error(model: WorldModel, batch: Tensors) -> Tensor:
    """A diagnostic: the reconstruction loss on the predicted half of each sequence, up to its next reset."""
    half = len(batch["first"]) // 2
    errors = model.observations.loss(open_loop(model, batch, half), batch)[half:]
    same_episode = batch["first"][half:].cumsum(0) == 0
    return (errors * same_episode).sum() / same_episode.sum().clamp(min=1)


# ---- Behaviour, learned in imagination ----


class ContinuousActor(nn.Module):
    """A tanh-squashed Gaussian policy: a = tanh(u), u ~ N(m, σ²)"""

    def __init__(self, state_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, args.units, args.actor_layers, 2 * action_size)
        self.std_shift = args.init_std + math.log(-math.expm1(-args.init_std))  # softplus(shift) = init_std
        self.noise = 0 if args.soft else args.action_noise

    def forward(self, state: Tensor) -> Gaussian:
        raw_mean, raw_std = self.net(state).chunk(2, -1)
        return Gaussian(5 * torch.tanh(raw_mean / 5), F.softplus(raw_std + self.std_shift) + 1e-4)

    def sample(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, its log π, and an estimate of the entropy."""
        gaussian = self(state)
        u = gaussian.sample()
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log tanh'(u), finite for any u
        log_prob = gaussian.log_prob(u) - log_slope.sum(-1)
        return u.tanh(), log_prob, -log_prob

    def explore(self, state: Tensor) -> Tensor:
        action = self(state).sample().tanh()
        return (action + self.noise * torch.randn_like(action)).clamp(-1, 1)

    def best(self, state: Tensor) -> Tensor:
        return self(state).mean.tanh()


class DiscreteActor(nn.Module):
    """a ~ Categorical(logits), as a one-hot vector"""

    def __init__(self, state_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, args.units, args.actor_layers, action_size)

    def sample(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action, its log π, and the entropy."""
        log_probs = self.net(state).log_softmax(-1)
        gumbel_noise = -torch.empty_like(log_probs).exponential_().log()
        action = one_hot_max(log_probs + gumbel_noise)
        return action, (action * log_probs).sum(-1), -(log_probs.exp() * log_probs).sum(-1)

    def explore(self, state: Tensor) -> Tensor:
        return self.sample(state)[0]

    def best(self, state: Tensor) -> Tensor:
        return one_hot_max(self.net(state))


def one_hot_max(scores: Tensor) -> Tensor:
    return F.one_hot(scores.argmax(-1), scores.shape[-1]).float()


class Critic(nn.Module):
    """The value network, `live[0]`. A twin of it and the target networks (`frozen`) belong to `variant_losses`."""

    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.live = nn.ModuleList([mlp(state_size, args.units, args.critic_layers, 1)])
        if args.twin_critics:
            self.live.append(mlp(state_size, args.units, args.critic_layers, 1))
        self.frozen = nn.ModuleList()
        if args.target_critic_every:
            self.frozen = copy.deepcopy(self.live).requires_grad_(False)
        self.updates = nn.Buffer(torch.tensor(0))
        self.best_reward = nn.Buffer(torch.tensor(0.0))  # in any batch so far, or the 0 that follows a termination

    def forward(self, state: Tensor) -> Tensor:
        return self.live[0](state).squeeze(-1)


class Dream(NamedTuple):
    states: Tensor  # (H + 1, N, S)  s_0 .. s_H
    log_probs: Tensor  # (H, N)  log π(a_k | s_k) for k = 0 .. H - 1
    entropies: Tensor  # (H, N)
    rewards: Tensor  # (H, N)  r_1 .. r_H
    discounts: Tensor  # (H, N)  γ c_1 .. γ c_H


def imagine(model: WorldModel, actor: ContinuousActor | DiscreteActor, start: Tensor, args: Args) -> Dream:
    """An imagined rollout: follow the prior from `start` (N, S) under the actor. No observation is decoded."""
    states = [start]
    log_probs = []
    entropies = []
    for _ in range(args.horizon):
        action, log_prob, entropy = actor.sample(states[-1].detach())
        with torch.set_grad_enabled(action.requires_grad):  # a discrete action passes no gradient
            states.append(model.rssm.imagine_step(states[-1], action))
        log_probs.append(log_prob)
        entropies.append(entropy)

    path = torch.stack(states)
    rewards = model.reward(path[1:])
    discounts = args.gamma * model.continues(path[1:])
    return Dream(path, torch.stack(log_probs), torch.stack(entropies), rewards, discounts)


def lambda_return(rewards: Tensor, discounts: Tensor, next_values: Tensor, lam: float) -> Tensor:
    """R_k = r_{k+1} + γ c_{k+1} ((1 - λ) v_{k+1} + λ R_{k+1}), from R_H = v_H. All are (H, N)."""
    bootstrapped = rewards + discounts * (1 - lam) * next_values
    carried = discounts * lam
    returns = []
    later = next_values[-1]
    for now, share in zip(bootstrapped.flip(0), carried.flip(0), strict=True):
        later = now + share * later
        returns.append(later)
    return torch.stack(returns[::-1])


def reach_weights(start_terminal: Tensor, discounts: Tensor) -> Tensor:
    """w_0 = 1 - terminal, w_k = w_{k-1} γ c_k: the discounted probability of reaching k. (N,), (H, N) -> (H, N)"""
    first_weight = ~start_terminal[None]  # (1, N)
    return torch.cat([first_weight, discounts[:-1].detach()]).cumprod(0)


def actor_loss(dream: Dream, returns: Tensor, values: Tensor, weights: Tensor, pathwise: bool, bonus: float) -> Tensor:
    """-mean w_k (objective + bonus · entropy). All are (H, N).

    For pathwise gradients the objective is R_k itself, backpropagated through critic, reward head and dynamics.
    A discrete action passes no gradient, so there it is REINFORCE's log π(a_k | s_k) sg(R_k - v_k).
    """
    objective = returns if pathwise else dream.log_probs * (returns - values).detach()
    return -(weights * (objective + bonus * dream.entropies)).mean()


def critic_loss(values: Tensor, returns: Tensor, weights: Tensor) -> Tensor:
    """mean w_k ½(v_k - sg R_k)². All are (H, N)."""
    return (weights * 0.5 * (values - returns.detach()).square()).mean()


# ---- One update ----


class Dreamer(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = torch.device(device)
        self.observation_space = observation_space
        self.actions = common.make_actions(action_space, args.action_low, args.action_high, skip_fixed=True)
        self.pathwise = isinstance(self.actions, common.BoxActions)
        require(self.pathwise or not args.auto_temperature, "--auto-temperature needs Box actions. Use --temperature.")

        self.model = WorldModel(observation_space, self.actions.size, args)
        actor_class = ContinuousActor if self.pathwise else DiscreteActor
        self.actor = actor_class(self.model.state_size, self.actions.size, args)
        self.critic = Critic(self.model.state_size, args)
        self.temperature = nn.ParameterDict({"log_alpha": torch.tensor(args.temperature or 1.0).log()})
        self.to(device)

        self.optimizers = {
            "model": torch.optim.Adam(self.model.parameters(), args.model_lr, fused=True),
            "actor": torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.live.parameters(), args.critic_lr, fused=True),
            "temperature": torch.optim.Adam(self.temperature.parameters(), args.critic_lr, fused=True),
        }
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size * args.batch_length)
        self.model_loss = common.compile_unrolled(model_loss, args.compile, self.device)
        self.imagine = common.compile_unrolled(imagine, args.compile, self.device)
        self.update = common.cuda_graph(self.update, args, device, self.optimizers.values())  # type: ignore

    def value_baseline(self) -> Tensor:
        """mean reward / (1 - γ). A critic learns the residual over it."""
        _, mean_reward = self.model.reward_units()
        return mean_reward / (1 - self.args.gamma)

    def values(self, states: Tensor) -> Tensor:
        return self.value_baseline() + self.critic(states)

    def capped(self, values: Tensor) -> Tensor:
        """At the best reward for ever. Where episodes end, all safe states are near it, and only errors are above.

        A pathwise actor would climb those errors, and the critic would then learn them.
        """
        if self.args.soft or not self.pathwise:  # a soft value also counts entropy
            return values
        scale, offset = self.model.reward_units()
        best = scale * self.model.reward_moments.standardise(self.critic.best_reward) + offset
        return values.minimum(torch.where(self.model.seen_terminal, best / (1 - self.args.gamma), math.inf))

    def behaviour_losses(self, start: Tensor, start_terminal: Tensor) -> tuple[Tensors, Tensors]:
        """The losses of actor and critic on one imagined rollout from each start state, and metrics."""
        args = self.args
        dream = self.imagine(self.model, self.actor, start, args)
        weights = reach_weights(start_terminal, dream.discounts)

        values = self.capped(self.values(dream.states))
        returns = lambda_return(dream.rewards, dream.discounts, values[1:], args.lam)

        losses = {
            "actor": actor_loss(dream, returns, values[:-1], weights, self.pathwise, args.entropy_bonus),
            "critic": critic_loss(self.values(dream.states[:-1].detach()), returns, weights),
        }
        return losses, {"charts/entropy": dream.entropies.mean(), "charts/value": values.mean()}

    def anneal(self, share: float) -> None:
        """At a constant rate the weights jitter, which is most of a small model's error."""
        rates = {"model": self.args.model_lr, "actor": self.args.actor_lr, "critic": self.args.critic_lr}
        for name, rate in rates.items():
            self.optimizers[name].param_groups[0]["lr"] = share * rate

    def update(self, batch: Tensors, before: Tensor | None = None) -> Tensors:
        """Train the world model on a batch of sequences, then actor and critic on rollouts imagined from it."""
        with self.precision.autocast():
            loss, states, metrics = self.model_loss(self.model, batch, self.args, before)
        self.last_states = states[-1].detach()
        metrics |= self.descend("model", loss)
        self.critic.best_reward.clamp_(min=batch["reward"].max())

        every = self.args.dream_every
        rows = slice((len(states) - 1) % every, None, every)  # so that the last time step is among them
        start = states[rows].detach().flatten(0, 1)
        start_terminal = batch["terminal"][rows].flatten()
        with self.precision.autocast():
            if self.args.has_variants:
                losses, dream_metrics = variant_losses(self, start, start_terminal)
            else:
                losses, dream_metrics = self.behaviour_losses(start, start_terminal)
        for name, loss in losses.items():
            metrics |= self.descend(name, loss)
        refresh_targets(self.critic, self.args.target_critic_every)

        return {tag: value.detach() for tag, value in (metrics | dream_metrics).items()}

    def descend(self, name: str, loss: Tensor) -> Tensors:
        """One gradient step on one network. The gradient may pass through the others, but is not kept there."""
        optimizer = self.optimizers[name]
        parameters = optimizer.param_groups[0]["params"]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
        optimizer.step()
        return {f"losses/{name}": loss, f"losses/{name}_grad_norm": norm}


# ---- Variants from SAC, which the paper does not have: a temperature, twin critics and target networks ----


def variant_losses(agent: Dreamer, start: Tensor, start_terminal: Tensor) -> tuple[Tensors, Tensors]:
    """What takes the place of `behaviour_losses` when any variant is on."""
    args = agent.args
    critic = agent.critic
    log_alpha = agent.temperature["log_alpha"]
    dream = agent.imagine(agent.model, agent.actor, start, args)
    weights = reach_weights(start_terminal, dream.discounts)

    # With a temperature, entropy is part of the reward, r - α log π, and there is no bonus beside it.
    rewards = dream.rewards
    bonus = args.entropy_bonus
    if args.soft:
        rewards = rewards - log_alpha.detach().exp() * dream.log_probs
        bonus = 0.0

    # Of twin critics, the lower counts.
    values = agent.capped(values_of_each(agent, critic.live, dream.states).amin(0))
    returns = lambda_return(rewards, dream.discounts, values[1:], args.lam)

    # Target networks give the critics' targets. The actor's returns stay those of the online critics.
    targets = returns
    if args.target_critic_every:
        frozen_values = agent.capped(values_of_each(agent, critic.frozen, dream.states[1:].detach()).amin(0))
        targets = lambda_return(rewards, dream.discounts, frozen_values, args.lam)

    losses = {"actor": actor_loss(dream, returns, values[:-1], weights, agent.pathwise, bonus)}
    predictions = values_of_each(agent, critic.live, dream.states[:-1].detach())
    losses["critic"] = torch.stack([critic_loss(each, targets, weights) for each in predictions]).sum()
    if args.auto_temperature:
        losses["temperature"] = temperature_loss(log_alpha, dream.log_probs, -agent.actions.size)

    metrics = {"charts/entropy": dream.entropies.mean(), "charts/value": values.mean()}
    if args.soft:
        metrics["charts/alpha"] = log_alpha.exp()
    return losses, metrics


def values_of_each(agent: Dreamer, critics: nn.ModuleList, states: Tensor) -> Tensor:
    """(..., S) -> (critics, ...)"""
    return agent.value_baseline() + torch.stack([critic(states).squeeze(-1) for critic in critics])


def temperature_loss(log_alpha: Tensor, log_probs: Tensor, target_entropy: float) -> Tensor:
    """-log α · sg(mean log π + target): α rises while the entropy is under its target."""
    return -log_alpha * (log_probs.mean() + target_entropy).detach()


def refresh_targets(critic: Critic, every: int) -> None:
    """Count an update, and after each `every` of them copy the critics to their target networks."""
    critic.updates.add_(1)
    if every:
        is_due = (critic.updates % every == 0).float()  # a weight, since a CUDA graph cannot branch
        for frozen, live in zip(critic.frozen.parameters(), critic.live.parameters(), strict=True):
            frozen.lerp_(live.detach(), is_due)


# ---- Acting, and the loop ----


class Policy(nn.Module):
    """`action, state = policy(obs, state)` in the environment's units. This is what --export writes.

    The state is [s, last action, 1], and zeros after a reset.
    """

    def __init__(self, agent: Dreamer) -> None:
        super().__init__()
        self.observations = agent.model.observations
        self.rssm = agent.model.rssm
        self.actor = agent.actor
        self.actions = agent.actions
        self.sampled = agent.args.eval_sampled

        self.sizes = [agent.model.state_size, agent.actions.env_size, 1]
        self.state_size = sum(self.sizes)
        last_action = [agent.model.state_size, agent.model.state_size + agent.actions.env_size]
        self.facts = {"state_size": self.state_size, "last_action": last_action, **agent.actions.facts}

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.act(self.observations.prepare(obs), state, explore=self.sampled)

    @torch.no_grad()
    def act(self, row: Tensors, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Filter an observation, or a batch of them, then act. Without `explore`, both take the mean."""
        latent, last_action, started = state.split(self.sizes, -1)
        last_action = self.actions.from_flat(last_action)
        embed = self.observations.encode(row)
        first = started[..., 0] == 0
        latent = self.rssm.observe_step(latent, last_action, embed, first, sample=explore)

        choice = self.actor.explore(latent) if explore else self.actor.best(latent)
        action = self.actions.to_env(choice)
        flat_action = action.reshape(*state.shape[:-1], -1).float()
        return action, torch.cat([latent, flat_action, torch.ones_like(started)], -1)


def learn(agent: Dreamer, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    policy = Policy(agent)
    replay = make_replay(agent, args)
    memory = common.Memory(state=torch.zeros(len(envs), policy.state_size, device=agent.device))
    carried = nothing_carried(agent, args)
    run.initialise(agent, args.init, statistics=Moments)
    run.notices.append(str(agent.precision))
    run.start(envs, agent, replay, player=memory, carried=carried, **agent.optimizers)

    while run.step < args.total_timesteps:
        if envs.ended.all():
            envs.reset()
        elif run.step < args.prefill:
            envs.step(agent.actions.random() for _ in envs)
        elif args.seek_signal and not agent.model.has_signal():
            envs.step(held_or_random(agent, env) for env in envs)
        else:
            actions, memory["state"] = policy.act(replay.newest(agent.device), memory["state"], explore=True)
            envs.step(actions)
        _, last_action, _ = memory["state"].split(policy.sizes, -1)
        last_action.copy_(envs.executed(last_action))
        memory["state"][envs.first] = 0

        for env in envs:
            row = make_row(agent, env.obs, env.action, env.reward, env.terminated)  # truncation is not terminal
            replay.add(row)
            agent.model.track(row)

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        update_from_replay(agent, replay, carried, run, since=previous)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()

    say_if_untrained(agent, run)


def held_or_random(agent: Dreamer, env: common.Recorder) -> Tensor:
    """Repeat the last action with a probability that differs by episode. Noise alone seldom gets a body far."""
    persistence = (env.episode_seed or 0) % 10 / 10
    if env.action is not None and torch.rand(()) < persistence:
        return env.action
    return agent.actions.random()


def update_from_replay(agent: Dreamer, replay: Replay, carried: Tensors, run: common.Run, since: int) -> None:
    """One update for every `update_every` steps after the prefill, once the replay buffer holds a sequence."""
    args = agent.args
    if replay.count < args.batch_length * replay.streams:
        return

    anneal_from = args.prefill + FULL_RATE_UPDATES * args.update_every
    if args.anneal_lr and since > anneal_from:
        agent.anneal((args.total_timesteps - since) / (args.total_timesteps - anneal_from))

    for _ in range(updates_by(run.step, args) - updates_by(since, args)):
        batch = next_batch(replay, carried, args, agent.device)
        metrics = agent.update(batch, carried["states"])
        carried["states"] = agent.last_states.clone()  # a CUDA graph writes to the same memory each time
        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            batch["first"][0] = True  # the diagnostic filters from a zero state
            run.log(metrics | {"losses/open_loop": open_loop_error(agent.model, batch)})


def nothing_carried(agent: Dreamer, args: Args) -> common.Memory:
    """Where each sequence of the last batch began, and the state at which it ended."""
    nowhere = torch.full((args.batch_size,), 2**62)
    states = torch.zeros(args.batch_size, agent.model.state_size, device=agent.device)
    return common.Memory(starts=nowhere, states=states)


def next_batch(replay: Replay, carried: Tensors, args: Args, device: torch.device) -> Tensors:
    """Most sequences go on where the last batch's stopped. Or the filter would drift after L steps of an episode."""
    if args.carry_on == 0:
        return replay.sample(args.batch_size, args.batch_length, device)

    onward = carried["starts"] + args.batch_length * replay.streams
    oldest, stop = replay.start_range(args.batch_length)
    goes_on = (oldest <= onward) & (onward < stop) & (torch.rand(args.batch_size) < args.carry_on)
    fresh = replay.random_starts(args.batch_size, args.batch_length)
    carried["starts"] = torch.where(goes_on, onward, fresh)

    batch = replay.read(carried["starts"], args.batch_length, device)
    batch["first"][0] |= ~goes_on.to(device)
    return batch


def updates_by(step: int, args: Args) -> int:
    """How many updates are due in all, by this environment step."""
    return int(max(0, step - args.prefill) / args.update_every)


def say_if_untrained(agent: Dreamer, run: common.Run) -> None:
    has_updated = bool(agent.optimizers["model"].state)
    if not has_updated and not run.result:
        remedy = "Raise --total-timesteps, or lower --prefill, --batch-length or --update-every."
        common.say(f"No update was made in {run.step} steps, so this run has learned nothing. {remedy}")


def make_player(agent: Dreamer) -> common.Player:
    policy = Policy(agent)
    prepare = torch.vmap(agent.model.observations.prepare)

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = prepare(envs.obs())  # on the CPU, as in `make_row`: MPS shrinks images only by whole factors
        rows = {name: column.to(agent.device) for name, column in rows.items()}
        return policy.act(rows, state, explore=agent.args.eval_sampled)

    state = torch.zeros(policy.state_size, device=agent.device)
    return common.Player(act, state, alone=agent.args.eval_sampled)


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


class RewardMoments(Moments):
    """If a fraction p of rewards is nonzero, the centre is p · mean, and the scale is as if p were at least 0.02."""

    def __init__(self) -> None:
        super().__init__(())
        self.zeros = nn.Buffer(torch.tensor(0))

    def track(self, x: Tensor) -> None:
        super().track(x)
        if not self.inherited and x == 0:
            self.zeros.add_(1)

    def units(self) -> tuple[Tensor, Tensor]:
        share = (self.count - self.zeros).clamp(min=1) / self.count.clamp(min=1)  # p
        centre = share * self.mean
        unit = self.std() * (0.02 / share).clamp(min=1).sqrt()
        return centre, unit

    def standardise(self, x: Tensor) -> Tensor:
        centre, unit = self.units()
        return (x - centre) / unit


class VectorCodec(nn.Module):
    """An MLP encoder and decoder for a flattened Box."""

    def __init__(self, space: Box, state_size: int, args: Args) -> None:
        super().__init__()
        size = math.prod(space.shape)
        self.moments = Moments((size,))
        self.weight = args.vector_scale
        self.encoder = mlp(size, args.units, 1, args.units)
        self.decoder = mlp(state_size, args.units, 2, size)

    def prepare(self, x: Tensor) -> Tensor:
        return x.flatten()

    def standardise(self, x: Tensor) -> Tensor:
        return self.moments.standardise(x).clamp(-10, 10)

    def encode(self, x: Tensor) -> Tensor:
        return self.encoder(self.standardise(x))

    def decode(self, state: Tensor) -> Tensor:
        return self.decoder(state)

    def loss(self, state: Tensor, x: Tensor) -> Tensor:
        return self.weight * 0.5 * (self.decode(state) - self.standardise(x)).square().sum(-1)


class ImageCodec(nn.Module):
    """A CNN encoder and decoder for an image (channels, height, width). Each layer halves its sides, to 4 or less."""

    def __init__(self, space: Box, state_size: int, args: Args) -> None:
        super().__init__()
        self.frames, channels, height, width = common.as_frames(torch.empty(space.shape)).shape
        if args.grayscale:
            channels = 1
        height = min(height, args.image_size)
        width = min(width, args.image_size)
        self.shape = (self.frames * channels, height, width)  # stacked frames become channels
        self.grayscale = channels == 1
        self.bounds = narrow_byte_bounds(space) if args.scale_by_bounds else None
        self.moments = Moments(self.shape, pooled=True)
        self.weight = args.image_scale

        halvings = max(1, math.ceil(math.log2(max(height, width) / 4)))
        depths = [self.shape[0]] + [args.cnn_depth * 2**i for i in range(halvings)]
        smallest = (depths[-1], math.ceil(height / 2**halvings), math.ceil(width / 2**halvings))
        down: list[nn.Module] = []
        for depth, deeper in pairwise(depths):
            down += [nn.Conv2d(depth, deeper, kernel_size=3, stride=2, padding=1), nn.SiLU()]
        up: list[nn.Module] = []
        for depth, shallower in pairwise(reversed(depths)):
            up += [nn.SiLU(), nn.ConvTranspose2d(depth, shallower, kernel_size=4, stride=2, padding=1)]

        # Without the two norms, the image loss inflates z until it saturates the GRU.
        size = math.prod(smallest)
        self.encoder = nn.Sequential(*down, nn.Flatten(), nn.Linear(size, args.units), nn.LayerNorm(args.units))
        self.decoder = nn.Sequential(nn.Linear(state_size, size), nn.LayerNorm(size), nn.Unflatten(1, smallest), *up)

    def prepare(self, x: Tensor) -> Tensor:
        """Shrink a raw image for the replay buffer. Bytes stay bytes."""
        image = x.float()
        if self.bounds is not None:  # or rounding would erase what is left of a 0/1 plane
            low, high = self.bounds.to(x.device)
            image = (255 * (image - low) / (high - low).clamp(min=1)).clamp(0, 255)

        image = common.as_frames(image).flatten(0, 1)
        small = F.adaptive_avg_pool2d(image[None], self.shape[1:])[0]
        if self.grayscale:
            small = small.unflatten(0, (self.frames, -1)).mean(1)
        return small.round().to(x.dtype) if x.dtype == torch.uint8 else small

    def encode(self, x: Tensor) -> Tensor:
        images = self.moments.standardise(x).reshape(-1, *self.shape)
        return self.encoder(images).reshape(*x.shape[:-3], -1)

    def decode(self, state: Tensor) -> Tensor:
        images = self.decoder(state.reshape(-1, state.shape[-1]))
        _, height, width = self.shape
        return images[..., :height, :width].reshape(*state.shape[:-1], *self.shape)

    def loss(self, state: Tensor, x: Tensor) -> Tensor:
        errors = F.mse_loss(self.decode(state), self.moments.standardise(x), reduction="none")
        return self.weight * 0.5 * errors.mean((-3, -2, -1))


def narrow_byte_bounds(space: Box) -> Tensor | None:
    """The low and the high bounds of a uint8 image, stacked, unless they are 0 and 255 throughout."""
    spans_a_byte = (space.low == 0).all() and (space.high == 255).all()
    if space.dtype != np.uint8 or spans_a_byte:
        return None
    return torch.tensor(np.stack([space.low, space.high]), dtype=torch.float32)


class Observations(nn.Module):
    """An encoder and a decoder for each entry of the observation. Embeddings are concatenated and losses summed."""

    def __init__(self, space: gym.Space, state_size: int, args: Args) -> None:
        super().__init__()
        self.codecs: dict[str, VectorCodec | ImageCodec] = {}
        for name, entry in common.by_name(space).items():
            require(isinstance(entry, Box), f"Unsupported observations: a {type(entry).__name__}. Use dagger.py.")
            codec_class = ImageCodec if common.is_image(entry) else VectorCodec
            self.codecs[name] = codec_class(entry, state_size, args)
        self.nets = nn.ModuleList(self.codecs.values())  # by position, since a key can be any text
        self.embed_size = args.units * len(self.codecs)

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """One raw observation, as the replay buffer stores it."""
        entries = common.by_name(obs)
        return {name: codec.prepare(entries[name]) for name, codec in self.codecs.items()}

    def track(self, row: Tensors) -> None:
        for name, codec in self.codecs.items():
            codec.moments.track(row[name])

    def encode(self, rows: Tensors) -> Tensor:
        return torch.cat([codec.encode(rows[name]) for name, codec in self.codecs.items()], -1)

    def loss(self, states: Tensor, rows: Tensors) -> Tensor:
        return torch.stack([codec.loss(states, rows[name]) for name, codec in self.codecs.items()]).sum(0)


# ---- The replay buffer ----


class Replay:
    """A circular replay buffer with one row per time step: (o_t, a_{t-1}, r_t, first_t, terminal_t).

    The environments add a row each in turn, so the rows of one lie `streams` apart.
    """

    def __init__(self, capacity: int, example: Tensors, streams: int = 1) -> None:
        row_bytes = sum(value.nbytes for value in example.values())
        common.require_memory(capacity * row_bytes, f"A replay of {capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: torch.empty(capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}
        self.capacity = capacity
        self.streams = streams
        self.count = 0

    def add(self, row: Tensors) -> None:
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        self.count += 1

    def newest(self, device: torch.device | str = "cpu") -> Tensors:
        index = torch.arange(self.count - self.streams, self.count) % self.capacity
        return {name: column[index].to(device) for name, column in self.columns.items()}

    def start_range(self, length: int) -> tuple[int, int]:
        """The oldest row, and the first from which a sequence would run past the newest."""
        return max(0, self.count - self.capacity), self.count - (length - 1) * self.streams

    def random_starts(self, windows: int, length: int) -> Tensor:
        return torch.randint(*self.start_range(length), (windows,))

    def read(self, starts: Tensor, length: int, device: torch.device | str = "cpu") -> Tensors:
        """Sequences (L, B, ...) of one environment each. They may span episodes, so short episodes are used too."""
        index = (starts + self.streams * torch.arange(length)[:, None]) % self.capacity
        return {name: column[index].to(device) for name, column in self.columns.items()}

    def sample(self, windows: int, length: int, device: torch.device | str = "cpu") -> Tensors:
        """Random sequences, each of which starts from a zero state."""
        batch = self.read(self.random_starts(windows, length), length, device)
        batch["first"][0] = True
        return batch


def make_replay(agent: Dreamer, args: Args) -> Replay:
    fits = 2 <= args.batch_length <= args.buffer_size // args.num_envs
    require(fits, "--batch-length must lie between 2 and --buffer-size over --num-envs.")
    example = make_row(agent, common.blank_obs(agent.observation_space))
    return Replay(args.buffer_size, example, args.num_envs)


def make_row(
    agent: Dreamer, obs: Any, action: Tensor | None = None, reward: float = 0, terminal: bool = False
) -> Tensors:
    """One time step for the replay buffer, from raw values. With no action, `obs` came from a reset."""
    row = agent.model.observations.prepare(common.as_tensors(obs, agent.observation_space))
    if action is None:
        row["action"] = torch.zeros(agent.actions.size)
    else:
        row["action"] = agent.actions.from_flat(action.flatten().to(agent.device))
    row["reward"] = torch.tensor(reward, dtype=torch.float32)
    row["first"] = torch.tensor(action is None)
    row["terminal"] = torch.tensor(terminal)
    return {name: value.to(agent.device) for name, value in row.items()}


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, paper=PAPER)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
        with common.make_env(args) as env:  # anew, with the chosen action repeat
            agent = run.build(Dreamer, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            run.finish(common.evaluate(player, args))
        policy = Policy(agent)
        return common.conclude(run, env, player, policy, policy.facts)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
