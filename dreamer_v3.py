"""A simplified DreamerV3. The published algorithm, in full, is dreamer_v3_nature.py.

This is Dreamer with discrete latents, and with losses whose scale does not depend on the task.

    python dreamer_v3.py                                       # Pendulum, on a laptop's CPU
    python dreamer_v3.py --env my_module:MyEnv-v0 --total-timesteps 50000

Paper: Hafner et al., Mastering Diverse Domains through World Models, 2023, https://arxiv.org/abs/2301.04104.
A diff against dreamer.py shows what V3 changed. Departures from it (docs/dreamer_v3.md has the reasons):
- Observations and rewards are standardised before symlog and the two-hot heads, which alone do not remove an offset.
- Small networks with a plain GRU, layer norm and Adam. `--preset` has the published sizes.
- While every reward is the same, the agent acts at random and holds its actions, to find something to learn.
- Most sequences continue those of the last batch, and the learning rates are annealed to 0.
- With one or two continuous actions, the actor learns by REINFORCE, as in the authors' later code.
- Imagined rollouts start from every second replayed state, and the critic learns from them alone.

The file reads: world model, behaviour, update, loop. Encoders and the replay buffer follow.
Shapes: L sequence length, B batch size, H horizon, N rollouts, S state, E embedding, A action, G groups, C classes.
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
from common import Count, Discount, Fraction, FromTask, Layers, LayersOr0, NonNegative, Positive, Size, Whole, require

Tensors = dict[str, Tensor]
FULL_RATE_UPDATES = 2000  # before annealing begins, since a short run needs all of its speed


@dataclass
class Args(common.RunArgs):
    """A simplified DreamerV3; dreamer_v3_nature.py is the published one. Rerun a command to resume its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 6000  # training budget, in environment steps
    eval_every: FromTask[Whole] = 2000  # steps between evaluations during training, which choose best.pt; 0 is none
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    preset: Literal["paper", "1M", "12M"] | None = None  # published sizes and hyperparameters; other flags override it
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
    rewarded_windows: Whole = 0  # sequences per batch drawn to contain a nonzero reward; for very sparse rewards

    # Network sizes
    deter_size: FromTask[Size] = 64  # size of the deterministic state h
    groups: Size = 16  # G, categorical variables in the stochastic state z
    classes: Size = 8  # C, classes of each categorical variable
    units: FromTask[Size] = 64  # width of every hidden layer
    cnn_depth: Size = 8  # channels of the first convolution; each later one doubles them
    prior_layers: LayersOr0 = 1  # hidden layers of the prior
    vector_layers: Layers = 2  # hidden layers of a vector's encoder, and of its decoder
    head_layers: LayersOr0 = 2  # hidden layers of the reward and continue heads
    actor_layers: LayersOr0 = 2  # hidden layers of the actor
    critic_layers: LayersOr0 = 2  # hidden layers of the critic
    bins: Size = 41  # two-hot bins of the reward head and the critic; an odd number
    bin_limit: Positive = 10.0  # the outermost bins lie at ±symexp of this

    # Learning the world model
    model_lr: Positive = 3e-3  # learning rate of the world model
    vector_scale: NonNegative = 50.0  # weight of a vector's reconstruction loss, summed over its entries
    image_scale: NonNegative = 1000.0  # weight of an image's reconstruction loss, averaged over its pixels
    reward_scale: NonNegative = 50.0  # weight of the reward head's cross-entropy
    continue_scale: NonNegative = 50.0  # weight of the continue head's cross-entropy
    dynamics_scale: NonNegative = 0.5  # weight of the dynamics loss, the KL that trains the prior
    representation_scale: NonNegative = 0.1  # weight of the representation loss, the KL that trains the posterior
    free_nats: NonNegative = 1.0  # free nats: a time step's KL is not penalised below this
    unimix: Fraction = 0.01  # weight of the uniform distribution mixed into every categorical
    max_grad_norm: Positive = 100.0  # maximum norm for gradient clipping
    anneal_lr: bool = True  # after 2,000 updates, anneal the learning rates linearly to 0 at the end of the budget

    # Learning the actor and the critic
    horizon: Count = 10  # H, the imagination horizon: steps in an imagined rollout
    dream_every: Count = 2  # start an imagined rollout from every Nth state of a sequence
    gamma: FromTask[Discount] = 0.98  # γ, the discount factor per decision
    lam: Fraction = 0.95  # λ of the λ-return; 0 bootstraps after one step, 1 only at the horizon
    pathwise: FromTask[bool] = False  # for Box actions, differentiate through the rollout in place of REINFORCE
    actor_lr: Positive = 1e-3  # learning rate of the actor
    critic_lr: Positive = 2e-3  # learning rate of the critic
    entropy_bonus: NonNegative = 2e-3  # η, weight of the entropy bonus beside the normalised advantage
    spread_rate: Fraction = 0.01  # moving-average rate of the percentiles for return normalisation
    tau: Fraction = 0.02  # Polyak averaging rate of the slow critic

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(self.action_repeat, pixels=self.pixels)

    def fitted_defaults(self) -> dict[str, Any]:
        defaults = common.protocol_defaults(self) | common.as_trained(self.init, "scale_by_bounds", "action_repeat")
        if not self.preset:
            defaults |= common.as_trained(self.init, "deter_size", "units", scripts=("dreamer_v3",))
        return defaults | {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)}


# "paper" is the small model of 2023, which the published DeepMind Control curves from vectors belong to.
PAPER: dict[str, Any] = {
    "action_repeat": 2, "image_size": 64, "update_every": 4.0, "batch_length": 64,
    "deter_size": 512, "groups": 32, "classes": 32, "units": 512, "cnn_depth": 32,
    "bins": 255, "bin_limit": 20.0, "model_lr": 1e-4, "vector_scale": 2.0, "reward_scale": 1.0, "continue_scale": 1.0,
    "horizon": 15, "dream_every": 1, "gamma": 1 - 1 / 333, "actor_lr": 3e-5, "critic_lr": 3e-5,
    "image_scale": 200.0, "entropy_bonus": 3e-4, "seek_signal": False, "carry_on": 0.0, "anneal_lr": False,
    "pathwise": True,
}  # fmt: skip
LATER = PAPER | {
    "prior_layers": 2, "vector_layers": 3, "head_layers": 1, "actor_layers": 3, "critic_layers": 3,
    "dynamics_scale": 1.0, "model_lr": 4e-5, "actor_lr": 4e-5, "critic_lr": 4e-5, "pathwise": False,
}  # fmt: skip
PRESETS = {
    "paper": PAPER,
    "1M": LATER | {"classes": 4, "units": 64, "cnn_depth": 4, "action_repeat": 1, "update_every": 1.0},
    "12M": LATER | {"deter_size": 2048, "classes": 16, "units": 256, "cnn_depth": 16},
}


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
    """The budget grows with an episode's length and with the sizes of the spaces. So does the discount's horizon."""
    episode = env.time_limit or 1000  # decisions
    size = min(common.count_numbers(env.observation_space) + common.count_numbers(env.action_space), 20)
    repeat = action_repeat_for(env, args)
    budget = min(max(15 * episode * size // 2, 6000), 100_000) * repeat
    defaults: dict[str, Any] = {
        "total_timesteps": budget,
        "eval_every": max(2000, budget // 10),
        "action_repeat": repeat,
        "update_every": 4.0 * repeat,
        "gamma": 0.98 if episode / repeat <= 250 else 0.99,
    }
    if isinstance(env.action_space, Box) and common.count_numbers(env.action_space) > 2:
        defaults |= {"pathwise": True, "deter_size": 128, "units": 128}  # REINFORCE's noise grows with each joint
    return defaults


# ---- The world model ----


def hidden_layers(inputs: int, units: int, layers: int) -> nn.Sequential:
    sizes = [inputs] + [units] * layers
    hidden: list[nn.Module] = []
    for size, next_size in pairwise(sizes):
        hidden += [nn.Linear(size, next_size), nn.LayerNorm(next_size), nn.SiLU()]
    return nn.Sequential(*hidden)


def mlp(inputs: int, units: int, layers: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    """`gain` scales the output layer's initial weights."""
    output = nn.Linear(units if layers else inputs, outputs)
    for parameter in output.parameters():
        parameter.data *= gain
    return nn.Sequential(*hidden_layers(inputs, units, layers), output)


def symlog(x: Tensor) -> Tensor:
    """sign(x) log(1 + |x|): near x for small x, and logarithmic beyond."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class TwoHotHead(nn.Module):
    """Regression as classification over bins, so that the gradient's scale does not depend on the target's."""

    def __init__(self, state_size: int, layers: int, args: Args) -> None:
        super().__init__()
        require(args.bins >= 3 and args.bins % 2, "--bins must be odd and at least 3, so that one lies at 0.")
        self.net = mlp(state_size, args.units, layers, args.bins, gain=0)
        positive = symexp(torch.linspace(0, args.bin_limit, args.bins // 2 + 1)[1:])
        self.bins = nn.Buffer(torch.cat([-positive.flip(0), torch.zeros(1), positive]), persistent=False)

    def forward(self, state: Tensor) -> Tensor:
        """log p over the bins. (..., S) -> (..., bins)"""
        return self.net(state).float().log_softmax(-1)

    def mean(self, log_probs: Tensor) -> Tensor:
        """Σ p_i b_i. Mirrored bins cancel first, or the rounding of the huge outer terms would swamp the rest."""
        probs = log_probs.exp()
        half = len(self.bins) // 2
        surplus = probs[..., -half:] - probs[..., :half].flip(-1)  # of each positive bin over its mirror image
        return (surplus * self.bins[-half:]).sum(-1)

    def loss(self, log_probs: Tensor, *targets: Tensor) -> Tensor:
        """Cross-entropy with each target's two-hot encoding (two neighbouring bins, with that mean), summed."""
        target = torch.stack(targets, -1).detach()
        above = torch.bucketize(target, self.bins).clamp(1, len(self.bins) - 1)
        below = above - 1
        share = ((target - self.bins[below]) / (self.bins[above] - self.bins[below])).clamp(0, 1)
        at_below, at_above = log_probs.gather(-1, torch.cat([below, above], -1)).chunk(2, -1)
        return -torch.lerp(at_below, at_above, share).sum(-1)


class Categorical(NamedTuple):
    """G independent categorical variables of C classes. A value is their one-hot vectors concatenated, (..., G C)."""

    probs: Tensor  # (..., G, C)

    @property
    def mean(self) -> Tensor:
        return self.probs.flatten(-2)

    def sample(self) -> Tensor:
        """The straight-through estimator: the value is one-hot, and the gradient is that of the probabilities."""
        fixed = self.probs.detach()
        one_hot = one_hot_max(fixed / -torch.rand_like(fixed).log())  # equivalent to the Gumbel-max trick
        return (one_hot + (self.probs - fixed)).flatten(-2)

    def log_prob(self, x: Tensor) -> Tensor:
        return (x * self.mean.log()).sum(-1)

    def entropy(self) -> Tensor:
        return -self.log_prob(self.mean)


def unimix(logits: Tensor, classes: int, share: float) -> Categorical:
    """p = (1 - share) softmax + share / C. No class is ever ruled out, which bounds the KL."""
    probs = logits.float().unflatten(-1, (-1, classes)).softmax(-1)
    return Categorical((1 - share) * probs + share / classes)


def one_hot_max(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)


def kl_divergence(q: Tensor, p: Tensor) -> Tensor:
    """KL(q ‖ p) = Σ q log(q / p), over groups and classes. (..., G, C), (..., G, C) -> (...)"""
    return (q * (q / p).log()).sum((-2, -1))


def balanced_kl(q: Tensor, p: Tensor, args: Args) -> Tensor:
    """KL balancing: the prior moves quickly towards the posterior, and the posterior slowly towards the prior."""
    dynamics = kl_divergence(q.detach(), p).clamp(min=args.free_nats)
    representation = kl_divergence(q, p.detach()).clamp(min=args.free_nats)
    return args.dynamics_scale * dynamics + args.representation_scale * representation


class RSSM(nn.Module):
    """The recurrent state-space model. A latent state s = [h, z] has a deterministic and a stochastic part."""

    def __init__(self, embed_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        h = args.deter_size
        z = args.groups * args.classes
        self.sizes = [h, z]
        self.classes = args.classes
        self.unimix = args.unimix
        self.input = hidden_layers(z + action_size, args.units, 1)
        self.gru = nn.GRUCell(args.units, h)
        self.gru.bias_hh.data[h : 2 * h] += 1  # the update gate starts by keeping h
        self.action_gain = math.sqrt(args.groups)  # z's norm, or its sampling noise would drown the action
        self.prior_net = mlp(h, args.units, args.prior_layers, z)
        self.posterior_net = mlp(h + embed_size, args.units, 1, z)

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        """h_t = GRU([z_{t-1}, a_{t-1}], h_{t-1})"""
        h, z = state.split(self.sizes, -1)
        return self.gru(self.input(torch.cat([z, self.action_gain * action], -1)), h)

    def prior(self, h: Tensor) -> Categorical:
        """p(z_t | h_t): the transition model's prediction, before o_t is seen."""
        return unimix(self.prior_net(h), self.classes, self.unimix)

    def posterior(self, h: Tensor, embed: Tensor) -> Categorical:
        """q(z_t | h_t, o_t): the filtering posterior, after o_t is seen."""
        return unimix(self.posterior_net(torch.cat([h, embed], -1)), self.classes, self.unimix)

    def imagine_step(self, state: Tensor, action: Tensor, sample: bool = True) -> Tensor:
        h = self.advance(state, action)
        prior = self.prior(h)
        return torch.cat([h, prior.sample() if sample else prior.mean], -1)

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
        self.state_size = args.deter_size + args.groups * args.classes
        self.observations = Observations(observation_space, self.state_size, args)
        self.rssm = RSSM(self.observations.embed_size, action_size, args)
        self.reward_head = TwoHotHead(self.state_size, args.head_layers, args)
        self.continue_head = mlp(self.state_size, args.units, args.head_layers, 1)
        self.reward_moments = RewardMoments()
        self.seen_terminal = nn.Buffer(torch.tensor(False))

    def track(self, row: Tensors) -> None:
        """Add a time step to the running statistics that standardise observations and rewards."""
        self.observations.track(row)
        if not row["first"]:
            self.reward_moments.track(row["reward"])
        if row["terminal"]:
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
        return scale * self.reward_head.mean(self.reward_head(state)) + offset

    def continues(self, state: Tensor) -> Tensor:
        """c, the probability that the episode does not terminate at this state."""
        return self.continue_head(state).float().squeeze(-1).sigmoid()


def model_loss(
    model: WorldModel, batch: Tensors, args: Args, before: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensors]:
    """The negative ELBO: β_o ½|ô - symlog o|² + β_r twohot(r̂, r) + β_c BCE(ĉ, 1 - terminal) + the balanced KL.

    Returns its mean over (L, B), the posterior states (L, B, S) and metrics.
    """
    embeds = model.observations.encode(batch)
    states = model.rssm.observe(batch["action"], embeds, batch["first"], before=before)
    h = states[..., : args.deter_size]
    q = model.rssm.posterior(h, embeds).probs
    p = model.rssm.prior(h).probs

    observation_loss = model.observations.loss(states, batch)

    reward = model.reward_moments.standardise(batch["reward"])
    reward_loss = model.reward_head.loss(model.reward_head(states), reward)
    reward_loss = reward_loss * ~batch["first"]  # a first step's action is unseen

    logits = model.continue_head(states).squeeze(-1)
    continue_loss = F.binary_cross_entropy_with_logits(logits, (~batch["terminal"]).float(), reduction="none")

    loss = (
        observation_loss
        + args.reward_scale * reward_loss
        + args.continue_scale * continue_loss
        + balanced_kl(q, p, args)
    )
    terms = {
        "observation": observation_loss,
        "reward": reward_loss,
        "continue": continue_loss,
        "kl": kl_divergence(q, p),
    }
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


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor

    def sample(self) -> Tensor:
        return self.mean + self.std * torch.randn_like(self.mean)

    def log_prob(self, x: Tensor) -> Tensor:
        return (-0.5 * ((x - self.mean) / self.std).square() - self.std.log() - 0.5 * math.log(math.tau)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.std.log() + 0.5 * math.log(math.tau * math.e)).sum(-1)


class ContinuousActor(nn.Module):
    """a ~ N(tanh m, σ²), with σ between 0.1 and 1. It is clipped to [-1, 1] only for the model or environment."""

    def __init__(self, state_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, args.units, args.actor_layers, 2 * action_size, gain=0.01)

    def forward(self, state: Tensor) -> Gaussian:
        raw_mean, raw_std = self.net(state).float().chunk(2, -1)
        return Gaussian(raw_mean.tanh(), 0.1 + 0.9 * (raw_std + 2).sigmoid())

    def explore(self, state: Tensor) -> Tensor:
        return self(state).sample().clamp(-1, 1)

    def best(self, state: Tensor) -> Tensor:
        return self(state).mean


class DiscreteActor(nn.Module):
    """a ~ Categorical, with unimix, as a one-hot vector"""

    def __init__(self, state_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(state_size, args.units, args.actor_layers, action_size, gain=0.01)
        self.classes = action_size
        self.unimix = args.unimix

    def forward(self, state: Tensor) -> Categorical:
        return unimix(self.net(state), self.classes, self.unimix)

    def explore(self, state: Tensor) -> Tensor:
        return self(state).sample()

    def best(self, state: Tensor) -> Tensor:
        return one_hot_max(self.net(state))


class Critic(nn.Module):
    """A two-hot value network, and the slow critic: a Polyak average of its weights that regularises it."""

    def __init__(self, state_size: int, args: Args) -> None:
        super().__init__()
        self.live = TwoHotHead(state_size, args.critic_layers, args)
        self.slow = copy.deepcopy(self.live).requires_grad_(False)

    @torch.no_grad()
    def follow(self, rate: float) -> None:
        for slow, live in zip(self.slow.parameters(), self.live.parameters(), strict=True):
            slow.lerp_(live, rate)


class ReturnSpread(nn.Module):
    """Return normalisation: max(1, 95th - 5th percentile of R), as moving averages. It never scales returns up."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.percentiles = nn.Buffer(torch.zeros(2))

    def forward(self, returns: Tensor) -> Tensor:
        ordered = returns.flatten().sort().values
        tail = len(ordered) // 20
        self.percentiles.lerp_(torch.stack([ordered[tail], ordered[-1 - tail]]), self.rate)
        low, high = self.percentiles
        return (high - low).clamp(min=1)


class Dream(NamedTuple):
    states: Tensor  # (H + 1, N, S)  s_0 .. s_H
    actions: Tensor  # (H, N, A)  a_0 .. a_{H-1}, before clipping
    rewards: Tensor  # (H, N)  r_1 .. r_H
    discounts: Tensor  # (H, N)  γ c_1 .. γ c_H


def imagine(model: WorldModel, actor: ContinuousActor | DiscreteActor, start: Tensor, args: Args) -> Dream:
    """An imagined rollout: follow the prior from `start` (N, S) under the actor, with no decoding."""
    states = [start]
    actions = []
    for _ in range(args.horizon):
        action = actor(states[-1].detach()).sample()
        clipped = action / action.detach().abs().clamp(min=1)  # unlike clamp, this keeps a gradient past the bounds
        states.append(model.rssm.imagine_step(states[-1], clipped))
        actions.append(action)

    path = torch.stack(states)
    rewards = model.reward(path[1:])
    discounts = args.gamma * model.continues(path[1:])
    return Dream(path, torch.stack(actions), rewards, discounts)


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


def actor_loss(log_probs: Tensor, entropies: Tensor, advantages: Tensor, weights: Tensor, bonus: float) -> Tensor:
    """REINFORCE, for either kind of action: -mean w_k (log π(a_k | s_k) sg(A_k) + η entropy_k). All are (H, N)."""
    return -(weights * (log_probs * advantages.detach() + bonus * entropies)).mean()


def pathwise_loss(entropies: Tensor, advantages: Tensor, weights: Tensor, bonus: float) -> Tensor:
    """-mean w_k (A_k + η entropy_k), whose gradient reaches the actions through the critic and the model."""
    return -(weights * (advantages + bonus * entropies)).mean()


def critic_loss(critic: Critic, states: Tensor, returns: Tensor, weights: Tensor) -> Tensor:
    """mean w_k (twohot(v_k, sg(R_k)) + twohot(v_k, the slow critic's v_k))"""
    slow_values = critic.slow.mean(critic.slow(states))
    return (weights * critic.live.loss(critic.live(states), returns, slow_values)).mean()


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

        self.model = WorldModel(observation_space, self.actions.size, args)
        actor_class = ContinuousActor if isinstance(self.actions, common.BoxActions) else DiscreteActor
        self.actor = actor_class(self.model.state_size, self.actions.size, args)
        self.critic = Critic(self.model.state_size, args)
        self.spread = ReturnSpread(args.spread_rate)
        self.to(device)

        self.optimizers = {
            "model": torch.optim.Adam(self.model.parameters(), args.model_lr, fused=True),
            "actor": torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.live.parameters(), args.critic_lr, fused=True),
        }
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size * args.batch_length)
        self.model_loss = common.compile_unrolled(model_loss, args.compile, self.device)
        self.imagine = common.compile_unrolled(imagine, args.compile, self.device)
        self.update = common.cuda_graph(self.update, args, device, self.optimizers.values())  # type: ignore

    def behaviour_losses(self, start: Tensor, start_terminal: Tensor) -> tuple[Tensors, Tensors]:
        """The losses of actor and critic on one imagined rollout from each start state, and metrics."""
        args = self.args
        pathwise = args.pathwise and isinstance(self.actor, ContinuousActor)
        _, mean_reward = self.model.reward_units()
        base = mean_reward / (1 - args.gamma)  # the value baseline; the critic adds a residual
        with torch.set_grad_enabled(pathwise):
            dream = self.imagine(self.model, self.actor, start, args)
            values = base + self.critic.live.mean(self.critic.live(dream.states))

        weights = reach_weights(start_terminal, dream.discounts)
        returns = lambda_return(dream.rewards, dream.discounts, values[1:], args.lam)
        spread = self.spread(returns.detach())
        advantages = (returns - values[:-1].detach()) / spread

        states = dream.states[:-1].detach()
        policy = self.actor(states)
        entropies = policy.entropy()
        if pathwise:
            loss = pathwise_loss(entropies, advantages, weights, args.entropy_bonus)
        else:
            loss = actor_loss(policy.log_prob(dream.actions), entropies, advantages, weights, args.entropy_bonus)
        losses = {"actor": loss, "critic": critic_loss(self.critic, states, returns - base, weights)}
        return losses, {"charts/entropy": entropies.mean(), "charts/value": values.mean(), "charts/spread": spread}

    def losses(self, batch: Tensors, before: Tensor | None = None) -> tuple[Tensors, Tensors]:
        """The model's loss on a batch, the actor's and the critic's on imagined rollouts, and metrics."""
        loss, states, metrics = self.model_loss(self.model, batch, self.args, before)
        self.last_states = states[-1].detach()

        every = self.args.dream_every
        rows = slice((len(states) - 1) % every, None, every)  # so that the last time step is among them
        start = states[rows].detach().flatten(0, 1)
        start_terminal = batch["terminal"][rows].flatten()
        losses, dream_metrics = self.behaviour_losses(start, start_terminal)
        return {"model": loss} | losses, metrics | dream_metrics

    def anneal(self, share: float) -> None:
        """At a constant rate the weights jitter, which is most of a small model's error."""
        rates = {"model": self.args.model_lr, "actor": self.args.actor_lr, "critic": self.args.critic_lr}
        for name, rate in rates.items():
            self.optimizers[name].param_groups[0]["lr"] = share * rate

    def update(self, batch: Tensors, before: Tensor | None = None) -> Tensors:
        """One gradient step of each network on its own loss. A gradient may pass through others, but is not kept."""
        with self.precision.autocast():
            losses, metrics = self.losses(batch, before)
        for name, loss in losses.items():
            loss.backward(inputs=self.optimizers[name].param_groups[0]["params"])
            metrics[f"losses/{name}"] = loss

        for name, optimizer in self.optimizers.items():
            parameters = optimizer.param_groups[0]["params"]
            norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
            metrics[f"losses/{name}_grad_norm"] = norm
            optimizer.step()
            optimizer.zero_grad()
        self.critic.follow(self.args.tau)
        return {tag: value.detach() for tag, value in metrics.items()}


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
        return replay.sample(args.batch_size, args.batch_length, device, args.rewarded_windows)

    onward = carried["starts"] + args.batch_length * replay.streams
    oldest, stop = replay.start_range(args.batch_length)
    goes_on = (oldest <= onward) & (onward < stop) & (torch.rand(args.batch_size) < args.carry_on)
    goes_on[: args.rewarded_windows] = False
    fresh = replay.random_starts(args.batch_size, args.batch_length, args.rewarded_windows)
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
        self.encoder = hidden_layers(size, args.units, args.vector_layers)
        self.decoder = mlp(state_size, args.units, args.vector_layers, size)

    def prepare(self, x: Tensor) -> Tensor:
        return x.flatten()

    def standardise(self, x: Tensor) -> Tensor:
        return symlog(self.moments.standardise(x))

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

    def random_starts(self, windows: int, length: int, rewarded: int = 0) -> Tensor:
        oldest, stop = self.start_range(length)
        starts = torch.randint(oldest, stop, (windows,))
        if rewarded:
            moved = self.starts_before_rewards(min(rewarded, windows), length, oldest)
            starts[: len(moved)] = moved.clamp(oldest, stop - 1)
        return starts

    def read(self, starts: Tensor, length: int, device: torch.device | str = "cpu") -> Tensors:
        """Sequences (L, B, ...) of one environment each. They may span episodes, so short episodes are used too."""
        index = (starts + self.streams * torch.arange(length)[:, None]) % self.capacity
        return {name: column[index].to(device) for name, column in self.columns.items()}

    def sample(self, windows: int, length: int, device: torch.device | str = "cpu", rewarded: int = 0) -> Tensors:
        """Random sequences, each of which starts from a zero state."""
        batch = self.read(self.random_starts(windows, length, rewarded), length, device)
        batch["first"][0] = True
        return batch

    def starts_before_rewards(self, windows: int, length: int, oldest: int) -> Tensor:
        """Of sequences with a reward in their second half: `windows` of them, if a fixed-cost search finds enough."""
        rows = torch.randint(oldest, self.count, (2**14,))
        is_rewarded = self.columns["reward"][rows % self.capacity] != 0
        rows = rows[is_rewarded][:windows]
        steps_before = torch.randint(length // 2, length, rows.shape)
        return rows - steps_before * self.streams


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
    args = common.resolve(args, **PRESETS)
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
    train(common.parse_args(Args, None, **PRESETS))
