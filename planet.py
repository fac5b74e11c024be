"""PlaNet: model-based RL that learns a latent world model, and acts in it by model-predictive control (MPC).

    python planet.py --action-repeat 4                         # Pendulum, on a laptop's CPU
    python planet.py --env folio_envs:Navigation-v0 --collision-head --total-timesteps 8000

Paper: Hafner et al., Learning Latent Dynamics for Planning from Pixels, ICML 2019,
https://arxiv.org/abs/1811.04551. Departures from it (docs/planet.md has the reasons):
- Observations and rewards are standardised, so that no setting depends on their units.
- Small networks, a small search, and padded convolutions. `--preset paper` has the paper's sizes.
- While every reward is the same, the agent acts at random and holds its actions, to find something to learn.
- Planning follows the model's means, unless `--sample-states`, and discounts a little.
- A plan's noise is correlated in time, which lets a small search find a sustained push.
- A continue head lets the planner see termination, and an ending head anticipates one beyond its horizon.
- For discrete actions, the cross-entropy method (CEM) fits categorical distributions.

The file reads: world model, planner, update, additions to the model, loop. Encoders and the replay buffer follow.
Shapes: L sequence length, B batch size, H horizon, J candidates, K elites, S state, E embedding, A action.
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


@dataclass
class Args(common.RunArgs):
    """PlaNet. Rerun a command to resume its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 6000  # training budget, in environment steps
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    preset: Literal["paper"] | None = None  # the paper's sizes and hyperparameters; other flags override it
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it
    eval_every: FromTask[Whole] = 10_000  # steps between evaluations during training, which choose best.pt; 0 is none

    # Observations and actions
    action_repeat: FromTask[Count] = 1  # environment steps per decision
    action_low: tuple[float, ...] = ()  # narrower lower bounds, one per action dimension
    action_high: tuple[float, ...] = ()  # narrower upper bounds; equal bounds fix a dimension
    pixels: bool = False  # learn from rendered frames instead of the observation
    image_size: Size = 32  # longer image sides are shrunk to this
    grayscale: bool = False  # convert images to grayscale, by averaging their channels
    scale_by_bounds: bool = True  # an image's scale is that of its declared bounds; without this, uint8's is 0 to 255
    bit_depth: Count = 8  # bits kept of a uint8 image; noise replaces the rest

    # Replay buffer
    prefill: Whole = 500  # steps of random actions before learning starts
    seek_signal: bool = True  # after them, act at random with held actions until a reward varies or an episode ends
    update_every: FromTask[Positive] = 4.0  # environment steps per gradient update
    buffer_size: Count = 500_000  # capacity of the replay buffer, in time steps
    batch_size: Count = 16  # B, sequences per batch
    batch_length: Count = 16  # L, time steps per sequence

    # Network sizes
    deter_size: FromTask[Size] = 64  # size of the deterministic state h, and of the RSSM's hidden layers
    stoch_size: Size = 16  # size of the stochastic state z
    units: FromTask[Size] = 64  # width of every other hidden layer
    cnn_depth: Size = 8  # channels of the first convolution; each later one doubles them
    reward_layers: LayersOr0 = 2  # hidden layers of the reward and collision heads
    continue_layers: LayersOr0 = 2  # hidden layers of the continue head

    # Learning the world model
    model_lr: Positive = 2e-3  # learning rate of the world model
    vector_scale: NonNegative = 100.0  # weight of a vector's reconstruction loss, summed over its entries
    image_scale: FromTask[NonNegative] = 200.0  # weight of an image's reconstruction loss, averaged over its pixels
    reward_scale: NonNegative = 10.0  # weight of the reward's squared error
    continue_head: bool = True  # predict termination; without it, imagined episodes never end
    continue_scale: NonNegative = 10.0  # weight of the continue head's cross-entropy
    kl_scale: NonNegative = 1.0  # weight of KL(posterior ‖ prior)
    free_nats: NonNegative = 1.0  # free nats: a time step's KL is not penalised below this
    max_grad_norm: Positive = 100.0  # maximum norm for gradient clipping

    # Additions to the world model, and ablations
    foresight: Discount = 0.97  # λ: plans anticipate a termination about 1 / (1 - λ) decisions ahead; 0 is off
    global_kl_beta: NonNegative = 0.0  # weight of the KL from the posterior to N(0, I)
    overshooting_distance: Count = 1  # D, for latent overshooting: train the prior 2 .. D steps ahead too; 1 is off
    overshooting_kl_beta: NonNegative = 1.0  # weight of the overshooting KL
    overshooting_reward_scale: NonNegative = 0.0  # weight of the reward's squared error on overshooting's states
    collision_head: bool = False  # also predict info["collision"], and plan to avoid it
    detach_reward: bool = False  # reward and collision heads get their own optimiser, and do not shape the state
    transition: Literal["rssm", "stochastic", "deterministic"] = "rssm"  # transition model: the RSSM, or an ablation

    # Planning: MPC with the cross-entropy method (CEM)
    horizon: FromTask[Whole] = 0  # H, the planning horizon in decisions; 0 is 16 / --action-repeat, but at least 6
    gamma: Fraction = 0.99  # γ, the discount factor per decision; a plan's last steps are the least certain
    candidates: Count = 100  # J, action sequences sampled in each CEM iteration
    elites: Count = 10  # K, the best candidates, to which the sampling distribution is refitted
    iterations: Count = 3  # CEM iterations per decision
    correlation: Discount = 0.9  # ρ per environment step, of the noise along a plan of Box actions; 0 is white noise
    sample_states: bool = False  # sample z when acting and planning, instead of taking its mean
    collision_weight: NonNegative = 3.0  # κ, a collision's cost, where the reward's root mean square is 1
    action_noise: NonNegative = 0.3  # exploration: σ of Gaussian noise, or ε of ε-greedy for discrete actions

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(self.action_repeat, events=("collision",), pixels=self.pixels)

    def fitted_defaults(self) -> dict[str, Any]:
        defaults = common.protocol_defaults(self) | common.as_trained(self.init, "scale_by_bounds", "action_repeat")
        if not self.preset:
            defaults |= common.as_trained(self.init, "deter_size", "units", scripts=("dreamer", "planet"))
        return defaults | {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)}


PAPER: dict[str, Any] = {
    "action_repeat": 4, "image_size": 64, "bit_depth": 5,
    "prefill": 5000, "update_every": 10.0, "batch_size": 50, "batch_length": 50,
    "deter_size": 200, "stoch_size": 30, "units": 300, "cnn_depth": 32, "reward_layers": 3, "continue_layers": 3,
    "model_lr": 1e-3, "vector_scale": 1.0, "image_scale": 200.0, "reward_scale": 10.0,
    "free_nats": 3.0, "max_grad_norm": 1000.0,
    "horizon": 12, "gamma": 1.0, "candidates": 1000, "elites": 100, "iterations": 10, "sample_states": True,
    "correlation": 0.0, "seek_signal": False,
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
    """The budget grows with an episode's length and with the sizes of the spaces."""
    episode = env.time_limit or 1000  # decisions
    size = min(common.count_numbers(env.observation_space) + common.count_numbers(env.action_space), 20)
    repeat = action_repeat_for(env, args)
    budget = min(max(15 * episode * size // 2, 6000), 60_000) * repeat
    defaults: dict[str, Any] = {
        "total_timesteps": budget,
        "eval_every": max(10_000, budget // 4),
        "action_repeat": repeat,
        "update_every": 4.0 * repeat,
    }
    if repeat > 1:
        defaults["horizon"] = 12  # half a second at 25 decisions a second, and the paper's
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

    def observe(self, actions: Tensor, embeds: Tensor, firsts: Tensor, sample: bool = True) -> Tensor:
        """Filter a batch of sequences. (L, B, A), (L, B, E), (L, B) -> (L, B, S)"""
        state = embeds.new_zeros(embeds.shape[1], sum(self.sizes))
        states = []
        for action, embed, first in zip(actions, embeds, firsts, strict=True):
            state = self.observe_step(state, action, embed, first, sample)
            states.append(state)
        return torch.stack(states)


class WorldModel(nn.Module):
    """The RSSM, with an observation encoder and decoder, a reward head and a continue head.

    The ending and collision heads are additions, which `additional_terms` trains.
    """

    def __init__(self, observation_space: gym.Space, action_size: int, args: Args) -> None:
        super().__init__()
        self.state_size = args.deter_size + args.stoch_size
        self.observations = Observations(observation_space, self.state_size, args)
        self.rssm = TRANSITIONS[args.transition](self.observations.embed_size, action_size, args)
        self.reward_head = mlp(self.state_size, args.units, args.reward_layers, 1)
        self.continue_head = mlp(self.state_size, args.units, args.continue_layers, 1) if args.continue_head else None
        self.ending_head = copy.deepcopy(self.continue_head)
        self.collision_head = mlp(self.state_size, args.units, args.reward_layers, 1) if args.collision_head else None
        self.foresight = args.foresight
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

    def ends_soon(self, state: Tensor) -> Tensor:
        """e = E[λ^n], where the episode terminates n decisions after this state."""
        may_end = torch.compiler.is_exporting() or self.seen_terminal  # an export cannot branch on a tensor
        if self.ending_head is None or not self.foresight or not may_end:
            return state.new_zeros(state.shape[:-1])
        return self.ending_head(state).squeeze(-1).sigmoid() * self.seen_terminal

    def collides(self, state: Tensor) -> Tensor:
        """The probability of a collision on the way to this state."""
        if self.collision_head is None:
            return state.new_zeros(state.shape[:-1])
        return self.collision_head(state).squeeze(-1).sigmoid()


def model_loss(model: WorldModel, batch: Tensors, args: Args) -> tuple[Tensor, Tensors]:
    """The negative ELBO: β_o ½|ô - o|² + β_r ½(r̂ - r)² + β_c BCE(ĉ, 1 - terminal) + β_kl max(KL(q ‖ p), free nats).

    Returns its mean over (L, B), with the terms of whichever additions are on, and metrics.
    """
    embeds = model.observations.encode(batch)
    states = model.rssm.observe(batch["action"], embeds, batch["first"])
    h = states[..., : args.deter_size]
    posterior = model.rssm.posterior(h, embeds)

    observation_loss = model.observations.loss(states, batch)
    kl = kl_divergence(posterior, model.rssm.prior(h))
    continue_loss = torch.zeros_like(kl)
    if model.continue_head is not None:
        continue_loss = cross_entropy(model.continue_head(states), ~batch["terminal"])
    reward_loss = reward_error(model, states, batch["reward"], args)
    reward_loss = reward_loss * ~batch["first"]  # a first step's action is unseen

    loss = (
        observation_loss
        + args.reward_scale * reward_loss
        + args.continue_scale * continue_loss
        + args.kl_scale * kl.clamp(min=args.free_nats)
    )
    terms = {"observation": observation_loss, "reward": reward_loss, "continue": continue_loss, "kl": kl}

    for name, weight, term in additional_terms(model, states, posterior, batch, args):
        loss = loss + weight * term
        terms[name] = term
    return loss.mean(), {f"losses/{name}": term.mean() for name, term in terms.items()}


def reward_error(model: WorldModel, states: Tensor, rewards: Tensor, args: Args) -> Tensor:
    """½(r̂ - r)²"""
    predicted = model.reward_head(states.detach() if args.detach_reward else states).squeeze(-1)
    return 0.5 * (predicted - model.reward_moments.standardise(rewards)).square()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits.squeeze(-1), targets.float(), reduction="none")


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


# ---- The planner: MPC with the cross-entropy method (CEM) ----


class ContinuousSearch(NamedTuple):
    """CEM's sampling distribution N(μ, σ²) over action sequences. Both are (H, B, 1, A)."""

    mean: Tensor
    std: Tensor

    def sample(self, count: int, rho: float = 0.0) -> Tensor:
        """μ + σ n, where n_k = ρ n_{k-1} + √(1 - ρ²) ε_k is correlated in time, so some plans keep pushing one way."""
        white = common.noise(torch.randn, self.mean.expand(-1, -1, count, -1), axis=1).unbind()  # H of (B, J, A)
        noise = [white[0]]
        for epsilon in white[1:]:
            noise.append(rho * noise[-1] + math.sqrt(1 - rho**2) * epsilon)
        return (self.mean + self.std * torch.stack(noise)).clamp(-1, 1)

    def refit(self, elites: Tensor) -> ContinuousSearch:
        variance = elites.var(2, correction=0, keepdim=True)
        return ContinuousSearch(elites.mean(2, keepdim=True), (variance + 1e-6).sqrt())

    def first_action(self, noise: float) -> Tensor:
        action = self.mean[0, :, 0]
        return (action + noise * common.noise(torch.randn, action)).clamp(-1, 1)


class DiscreteSearch(NamedTuple):
    """One categorical per step of a plan. (H, B, 1, A)"""

    probs: Tensor

    def sample(self, count: int, rho: float = 0.0) -> Tensor:
        """A plan's steps are independent, whatever ρ is."""
        uniform = common.noise(torch.rand, self.probs.expand(-1, -1, count, -1), axis=1)  # (H, B, J, A)
        gumbel_noise = -(-uniform.log()).log()
        return one_hot_max(self.probs.log() + gumbel_noise)

    def refit(self, elites: Tensor) -> DiscreteSearch:
        return DiscreteSearch(0.99 * elites.mean(2, keepdim=True) + 0.01 / elites.shape[-1])

    def first_action(self, noise: float) -> Tensor:
        probs = self.probs[0, :, 0]
        at_random = common.noise(torch.rand, probs[:, :1]) < noise
        return one_hot_max(torch.where(at_random, common.noise(torch.rand, probs), probs))


Search = ContinuousSearch | DiscreteSearch


def one_hot_max(scores: Tensor) -> Tensor:
    return F.one_hot(scores.argmax(-1), scores.shape[-1]).float()


def expected_rewards(model: WorldModel, start: Tensor, plans: Tensor, args: Args) -> Tensor:
    """(r̂_k - κ P(collision_k)) Π_{j<k} γ c_j (1 - (1 - λ) e_j) along the prior. (B, S), (H, B, J, A) -> (H, B, J)

    The last factor spreads a termination over the states that lead to it, so it counts before a plan can reach it.
    """
    states = [start.repeat_interleave(plans.shape[2], 0)]
    for actions in plans.flatten(1, 2):
        states.append(model.rssm.imagine_step(states[-1], actions, args.sample_states))

    steps_at_once = len(plans)
    if start.is_cpu:
        steps_at_once = max(1, 2048 // len(states[0]))  # few enough to stay in the cache
    paths = [torch.stack(states[k : k + steps_at_once]) for k in range(1, len(states), steps_at_once)]
    rewards = torch.cat([model.reward(path) - args.collision_weight * model.collides(path) for path in paths])
    continues = torch.cat([model.continues(path) for path in paths])
    ends_soon = torch.cat([model.ends_soon(path) for path in paths])

    survives = continues * (1 - (1 - args.foresight) * ends_soon)  # (H, B J)
    first_weight = torch.ones_like(rewards[:1])
    weights = torch.cat([first_weight, args.gamma * survives[:-1]]).cumprod(0)
    return (weights * rewards).unflatten(1, plans.shape[1:3])


def plan(
    model: WorldModel, start: Tensor, actions: common.BoxActions | common.DiscreteActions, args: Args
) -> list[Search]:
    """CEM from each state (B, S): sample plans, score them, refit to the elites. Returns every iteration's search."""
    horizon = args.horizon or max(6, 16 // args.action_repeat)
    ones = start.new_ones(horizon, len(start), 1, actions.size)
    search: Search
    if isinstance(actions, common.BoxActions):
        search = ContinuousSearch(mean=torch.zeros_like(ones), std=ones)
    else:
        search = DiscreteSearch(probs=ones / actions.size)

    searches = [search]
    for _ in range(args.iterations):
        plans = search.sample(args.candidates, args.correlation**args.action_repeat)
        scores = expected_rewards(model, start, plans, args).sum(0)
        best = scores.topk(args.elites).indices  # (B, K)
        elites = plans.take_along_dim(best[None, :, :, None], 2)  # (H, B, K, A)
        search = search.refit(elites)
        searches.append(search)
    return searches


# ---- One update ----


class PlaNet(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = torch.device(device)
        self.observation_space = observation_space
        self.actions = common.make_actions(action_space, args.action_low, args.action_high, skip_fixed=True)
        require(args.elites <= args.candidates, "--elites must be at most --candidates.")
        require(args.bit_depth <= 8, "--bit-depth must be at most 8.")

        self.model = WorldModel(observation_space, self.actions.size, args)
        self.to(device)

        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.model.named_parameters():
            is_detached = args.detach_reward and name.startswith(("reward_head", "collision_head"))
            group_name = "reward_heads" if is_detached else "model"
            groups.setdefault(group_name, []).append(parameter)
        self.optimizers = {name: torch.optim.Adam(group, args.model_lr, fused=True) for name, group in groups.items()}
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size * args.batch_length)
        self.model_loss = common.compile_unrolled(model_loss, args.compile, self.device)
        self.update = common.cuda_graph(self.update, args, device, self.optimizers.values())  # type: ignore

    def update(self, batch: Tensors) -> Tensors:
        """One gradient step of the world model on a batch of sequences. There is no actor or critic to train."""
        self.model.zero_grad()
        with self.precision.autocast():
            loss, metrics = self.model_loss(self.model, batch, self.args)
        loss.backward()
        metrics["losses/model"] = loss

        for name, optimizer in self.optimizers.items():
            parameters = optimizer.param_groups[0]["params"]
            norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
            optimizer.step()
            metrics[f"losses/{name}_grad_norm"] = norm

        return {tag: value.detach() for tag, value in metrics.items()}


# ---- Additions to the world model's loss, and the paper's ablations of the RSSM ----


def additional_terms(
    model: WorldModel, states: Tensor, posterior: Gaussian, batch: Tensors, args: Args
) -> list[tuple[str, float, Tensor]]:
    """The name, the weight and the value of each term that is on."""
    terms = []
    if model.ending_head is not None and args.foresight:
        logits = model.ending_head(states.detach())
        terms.append(("ending", 1.0, ending_error(logits, batch, args.foresight)))

    if args.global_kl_beta:
        standard_normal = Gaussian(states.new_zeros(()), states.new_ones(()))
        terms.append(("global_kl", args.global_kl_beta, kl_divergence(posterior, standard_normal)))

    if model.collision_head is not None:
        logits = model.collision_head(states.detach() if args.detach_reward else states)
        terms.append(("collision", args.reward_scale, cross_entropy(logits, batch["collision"]) * ~batch["first"]))

    if args.overshooting_distance > 1:
        kl, reward_loss = overshoot(model, states, posterior, batch, args)
        terms.append(("overshooting_kl", args.overshooting_kl_beta, kl))
        terms.append(("overshooting_reward", args.overshooting_reward_scale, reward_loss))
    return terms


def ending_error(logits: Tensor, batch: Tensors, foresight: float) -> Tensor:
    """BCE(ê_t, λ sg ê_{t+1}), where a terminal step has e = 1. (L, B, 1) -> (L, B)"""
    ending = torch.where(batch["terminal"], 1, logits.squeeze(-1).detach().sigmoid())
    has_next = ~batch["first"].roll(-1, 0)  # false at the last step too, since a sequence's step 0 is `first`
    return cross_entropy(logits, foresight * ending.roll(-1, 0)) * has_next


def overshoot(
    model: WorldModel, states: Tensor, posterior: Gaussian, batch: Tensors, args: Args
) -> tuple[Tensor, Tensor]:
    """Latent overshooting: roll the prior from each posterior s_t along the recorded actions, to p_{t+d|t}.

    Returns max(KL(sg q_{t+d} ‖ p_{t+d|t}), free nats) and the reward's error, each averaged over the pairs (t, d)
    with 2 ≤ d ≤ D and no reset between t and t + d. All t move together, so this takes D steps.
    """
    valid = torch.ones_like(batch["first"])
    kl_sum = states.new_zeros(())
    reward_sum = states.new_zeros(())
    pairs = states.new_zeros(())

    furthest = min(args.overshooting_distance, len(states) - 1)
    for d in range(1, furthest + 1):
        valid = valid[:-1] & ~batch["first"][d:]  # (L - d, B): the last start has left the sequence
        actions = batch["action"][d:].flatten(0, 1)
        h = model.rssm.advance(states[:-1].flatten(0, 1), actions).unflatten(0, valid.shape)
        prior = model.rssm.prior(h)
        states = torch.cat([h, prior.sample()], -1)

        if d >= 2:
            target = Gaussian(posterior.mean[d:].detach(), posterior.std[d:].detach())
            kl = kl_divergence(target, prior)
            error = reward_error(model, states, batch["reward"][d:], args)
            kl_sum = kl_sum + (kl.clamp(min=args.free_nats) * valid).sum()
            reward_sum = reward_sum + (error * valid).sum()
            pairs = pairs + valid.sum()

    return kl_sum / pairs.clamp(min=1), reward_sum / pairs.clamp(min=1)


class StochasticModel(RSSM):
    """An ablation: h starts afresh at each step, so the past reaches the future through the samples of z alone."""

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        h, z = state.split(self.sizes, -1)
        return super().advance(torch.cat([torch.zeros_like(h), z], -1), action)


class Noiseless(Gaussian):
    def sample(self) -> Tensor:
        return self.mean


class DeterministicModel(RSSM):
    """An ablation: z is its mean, and with σ = 1 the KL is half the prior's squared error."""

    def prior(self, h: Tensor) -> Gaussian:
        mean = super().prior(h).mean
        return Noiseless(mean, torch.ones_like(mean))

    def posterior(self, h: Tensor, embed: Tensor) -> Gaussian:
        mean = super().posterior(h, embed).mean
        return Noiseless(mean, torch.ones_like(mean))


TRANSITIONS = {"rssm": RSSM, "stochastic": StochasticModel, "deterministic": DeterministicModel}


# ---- Acting, and the loop ----


class Policy(nn.Module):
    """`action, state = policy(obs, state)` in the environment's units. This is what --export writes.

    The state is [s, last action, 1], and zeros after a reset.
    """

    def __init__(self, agent: PlaNet) -> None:
        super().__init__()
        self.model = agent.model
        self.actions = agent.actions
        self.args = agent.args

        self.sizes = [agent.model.state_size, agent.actions.env_size, 1]
        self.state_size = sum(self.sizes)
        last_action = [agent.model.state_size, agent.model.state_size + agent.actions.env_size]
        self.facts = {"state_size": self.state_size, "last_action": last_action, **agent.actions.facts}

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.act(self.model.observations.prepare(obs), state, explore=self.args.eval_sampled)

    @torch.no_grad()
    def act(self, row: Tensors, state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Filter an observation, or a batch of them, plan from there, and take the plan's first action."""
        latent, last_action, started = state.split(self.sizes, -1)
        last_action = self.actions.from_flat(last_action)
        embed = self.model.observations.encode(row)
        first = started[..., 0] == 0
        latent = self.model.rssm.observe_step(latent, last_action, embed, first, sample=self.args.sample_states)

        search = plan(self.model, torch.atleast_2d(latent), self.actions, self.args)[-1]
        choice = search.first_action(self.args.action_noise if explore else 0)
        action = self.actions.to_env(choice.reshape(*state.shape[:-1], -1))
        flat_action = action.reshape(*state.shape[:-1], -1).float()
        return action, torch.cat([latent, flat_action, torch.ones_like(started)], -1)


def learn(agent: PlaNet, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    policy = Policy(agent)
    replay = make_replay(agent, args)
    memory = common.Memory(state=torch.zeros(len(envs), policy.state_size, device=agent.device))
    run.initialise(agent, args.init, statistics=Moments)
    run.notices.append(str(agent.precision))
    run.start(envs, agent, replay, player=memory, **agent.optimizers)

    while run.step < args.total_timesteps:
        if envs.ended.all():
            envs.reset()
        elif run.step < args.prefill:
            envs.step(agent.actions.random() for _ in envs)
        elif args.seek_signal and not agent.model.has_signal():
            envs.step(held_or_random(agent, env) for env in envs)
        else:
            with torch.inference_mode():  # a tenth quicker than no_grad on products this small
                actions, state = policy.act(replay.newest(agent.device), memory["state"], explore=True)
            memory["state"].copy_(state)
            envs.step(actions)
        _, last_action, _ = memory["state"].split(policy.sizes, -1)
        last_action.copy_(envs.executed(last_action))
        memory["state"][envs.first] = 0

        for env in envs:
            row = make_row(agent, env.obs, env.action, env.reward, env.terminated, collided(env, args))
            replay.add(row)
            agent.model.track(row)

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        update_from_replay(agent, replay, run, since=previous)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()

    say_if_untrained(agent, run)


def held_or_random(agent: PlaNet, env: common.Recorder) -> Tensor:
    """Repeat the last action with a probability that differs by episode. Noise alone seldom gets a body far."""
    persistence = (env.episode_seed or 0) % 10 / 10
    if env.action is not None and torch.rand(()) < persistence:
        return env.action
    return agent.actions.random()


def update_from_replay(agent: PlaNet, replay: Replay, run: common.Run, since: int) -> None:
    """One update for every `update_every` steps after the prefill, once the replay buffer holds a sequence."""
    args = agent.args
    if replay.count < args.batch_length * replay.streams:
        return

    for _ in range(updates_by(run.step, args) - updates_by(since, args)):
        batch = replay.sample(args.batch_size, args.batch_length, agent.device)
        metrics = agent.update(batch)
        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics | {"losses/open_loop": open_loop_error(agent.model, batch)})


def updates_by(step: int, args: Args) -> int:
    """How many updates are due in all, by this environment step."""
    return int(max(0, step - args.prefill) / args.update_every)


def say_if_untrained(agent: PlaNet, run: common.Run) -> None:
    has_updated = bool(agent.optimizers["model"].state)
    if not has_updated and not run.result:
        remedy = "Raise --total-timesteps, or lower --prefill, --batch-length or --update-every."
        common.say(f"No update was made in {run.step} steps, so this run has learned nothing. {remedy}")


def make_player(agent: PlaNet) -> common.Player:
    policy = Policy(agent)
    prepare = torch.vmap(agent.model.observations.prepare)

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        rows = prepare(envs.obs())  # on the CPU, as in `make_row`: MPS shrinks images only by whole factors
        rows = {name: column.to(agent.device) for name, column in rows.items()}
        return policy.act(rows, state, explore=agent.args.eval_sampled)

    def count_collisions(env: common.Recorder) -> None:
        collision = collided(env, agent.args)
        if "collision" in env.info and not env.first:
            env.scores["collisions"] = env.scores.get("collisions", 0) + collision

    state = torch.zeros(policy.state_size, device=agent.device)
    model_draws_noise = agent.args.sample_states or agent.args.bit_depth < 8
    return common.Player(act, state, alone=model_draws_noise, watch=count_collisions)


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
        self.grain = 2 ** (8 - args.bit_depth) if space.dtype == np.uint8 else 1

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

    def standardise(self, x: Tensor) -> Tensor:
        if self.grain > 1:
            x = self.grain * (x // self.grain + torch.rand(x.shape, device=x.device))
        return self.moments.standardise(x)

    def encode(self, x: Tensor) -> Tensor:
        images = self.standardise(x).reshape(-1, *self.shape)
        return self.encoder(images).reshape(*x.shape[:-3], -1)

    def decode(self, state: Tensor) -> Tensor:
        images = self.decoder(state.reshape(-1, state.shape[-1]))
        _, height, width = self.shape
        return images[..., :height, :width].reshape(*state.shape[:-1], *self.shape)

    def loss(self, state: Tensor, x: Tensor) -> Tensor:
        errors = F.mse_loss(self.decode(state), self.standardise(x), reduction="none")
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

    def sample(self, windows: int, length: int, device: torch.device | str = "cpu") -> Tensors:
        """Sequences (L, B, ...) of one environment each. They may span episodes, so short episodes are used too."""
        oldest = max(0, self.count - self.capacity)
        stop = self.count - (length - 1) * self.streams  # a later start would run past the newest row
        starts = torch.randint(oldest, stop, (windows,))
        index = (starts + self.streams * torch.arange(length)[:, None]) % self.capacity

        batch = {name: column[index].to(device) for name, column in self.columns.items()}
        batch["first"][0] = True  # every sequence starts from a zero state
        return batch


def make_replay(agent: PlaNet, args: Args) -> Replay:
    fits = 2 <= args.batch_length <= args.buffer_size // args.num_envs
    require(fits, "--batch-length must lie between 2 and --buffer-size over --num-envs.")
    example = make_row(agent, common.blank_obs(agent.observation_space))
    return Replay(args.buffer_size, example, args.num_envs)


def make_row(
    agent: PlaNet,
    obs: Any,
    action: Tensor | None = None,
    reward: float = 0,
    terminal: bool = False,
    collision: bool = False,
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
    row["collision"] = torch.tensor(collision)
    return {name: value.to(agent.device) for name, value in row.items()}


def collided(env: common.Recorder, args: Args) -> bool:
    """Whether the latest step collided."""
    if env.first:
        return False
    if args.collision_head:
        require("collision" in env.info, '--collision-head needs info["collision"], true or false, from every step.')
    return bool(np.any(env.info.get("collision", False)))


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args, paper=PAPER)
    if args.foresight:  # the ending head's prediction depends on λ
        common.require_as_trained(args, args.evaluate, "foresight")
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
        with common.make_env(args) as env:  # anew, with the chosen action repeat
            agent = run.build(PlaNet, env.observation_space, env.action_space, args)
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
