"""GAIL: learn from demonstrations alone, by rewarding whatever a discriminator mistakes for the expert.

    python gail.py                                           # Pendulum from a scripted expert, in about a minute
    python gail.py --env CartPole-v1 --dataset my_demos.npz
    python gail.py --algo bc                                 # behaviour cloning alone; --algo rl is plain PPO
    python gail.py --algo bc --dataset arm.npz --export      # cloning needs no environment

Papers: Ho and Ermon, Generative Adversarial Imitation Learning, NeurIPS 2016, https://arxiv.org/abs/1606.03476;
Schulman et al., Proximal Policy Optimization Algorithms, https://arxiv.org/abs/1707.06347; and for absorbing states
and the gradient penalty, Kostrikov et al., Discriminator-Actor-Critic, ICLR 2019, https://arxiv.org/abs/1809.02925.
Departures from the first (docs/gail.md has the reasons):
- PPO takes the place of TRPO, and D is the probability of the expert, not of the policy.
- The discriminator takes several steps an iteration, with a gradient penalty. Terminations enter an absorbing state.
- Plain PPO explores with held noise, and leaves the policy alone, until a reward varies or an episode terminates.
- On a larger task the policy starts from behaviour cloning. `--bc-epochs 0` is GAIL alone.

The file reads: networks, discriminator, generator, iteration, loop, demonstrations, cloning. Normalisation follows.
Shapes: N environments, R time steps; O observation, A action, S recurrent state (0 without --rnn).
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, kl_divergence

import common
from common import Count, Discount, Fraction, FromTask, NonNegative, Positive, Size, Whole, require
from folio_envs import data

Tensors = dict[str, Tensor]


@dataclass
class Args(data.DataArgs, common.RunArgs):
    """GAIL. Rerun a command to resume its run."""

    env: str = ""  # Gymnasium id, or my_module:MyEnv-v0; by default the dataset's own, or with no dataset Pendulum-v1
    total_timesteps: FromTask[Count] = 100_000  # training budget, in environment steps
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    num_envs: FromTask[common.EnvCount] = 1  # parallel environments
    eval_every: FromTask[Whole] = 25_000  # steps between evaluations during training, which choose best.pt; 0 is none
    algo: Literal["gail", "rl", "bc"] = "gail"  # rl is PPO on the environment's reward; bc is behaviour cloning

    # Demonstrations, beside --dataset
    expert: str = ""  # roll out module:function or FILE.pt2; by default a scripted one, or info["expert_action"]
    num_demos: Whole = 0  # demonstration episodes to use; 0 is all of a file's, or 20 of an expert's
    subsample: Count = 1  # keep one demonstrated transition in this many
    random_steps: Count = 1000  # steps of random actions, pooled with the expert's to standardise observations

    # Pretraining by behaviour cloning
    bc_epochs: FromTask[int | None] = None  # epochs of cloning; None is 200 for bc, 100 for rl with demonstrations
    bc_lr: Positive = 1e-3  # learning rate of behaviour cloning
    warmup_iterations: Whole = 5  # iterations after cloning in which only the critic and the discriminator train

    # The discriminator
    reward_form: Literal["softplus", "logit", "logd"] = "softplus"  # -log(1 - D), log D - log(1 - D), or log D
    absorbing: bool = True  # a terminated episode enters an absorbing state, whose reward is learned too
    discriminator_steps: Count = 8  # gradient steps per iteration, each on an expert and a policy minibatch
    discriminator_lr: Positive = 2e-3  # learning rate of the discriminator
    gradient_penalty: FromTask[NonNegative] = 0.1  # c_gp, weight of the penalty between expert and policy samples
    discriminator_entropy: NonNegative = 0.0  # c_H, weight of the discriminator's entropy bonus

    # The generator
    generator: Literal["ppo_clip", "ppo_kl"] = "ppo_clip"  # PPO with a clipped ratio, or with an adaptive KL penalty
    rollout_steps: FromTask[Count] = 1024  # environment steps per iteration
    epochs: Count = 10  # PPO epochs over each rollout
    batch_size: Count = 256  # minibatch size of every network, in transitions; --rnn rounds it up to whole episodes
    gamma: FromTask[Discount] = 0.98  # γ, the discount factor
    lam: FromTask[Fraction] = 0.8  # λ of generalised advantage estimation (GAE)
    clip: Positive = 0.2  # ε, the clipping range of ppo_clip
    target_kl: Positive = 0.01  # the KL divergence per iteration that ppo_kl aims for
    entropy_bonus: NonNegative = 0.0  # c_ent, weight of the policy's entropy bonus
    actor_lr: FromTask[Positive] = 1e-3  # learning rate of the policy
    anneal_lr: bool = True  # anneal the policy's learning rate linearly to 0 over the budget
    critic_lr: Positive = 3e-3  # learning rate of the critic
    max_grad_norm: Positive = 0.5  # maximum norm for gradient clipping, of the policy and of the critic

    # Network sizes
    units: Size = 64  # width of every hidden layer
    rnn: bool = False  # give the policy and the critic an LSTM each, for partially observable tasks
    first_log_std: FromTask[float] = -0.5  # initial log σ of continuous actions, where the bounds are ±1
    action_range: tuple[float, ...] = ()  # bounds to act within, lows and then highs; with no environment, the data's


def task_defaults(env: common.Recorder, args: Args) -> dict[str, Any]:
    """The horizons grow with an episode's length, and the budget also with the sizes of the spaces."""
    episode = env.time_limit or 1000
    size = common.count_numbers(env.observation_space) + common.count_numbers(env.action_space)
    horizon = min(max(episode / 5, 50), 200)  # 1 / (1 - γ), of which GAE looks a tenth ahead
    budget = min(max(60 * episode * size, 100_000), 1_000_000)
    defaults = {
        "total_timesteps": budget,
        "eval_every": max(25_000, budget // 8),
        "num_envs": 16 if env.independent and not args.env_processes else 1,
        "rollout_steps": 1024 if episode <= 500 else 2048,
        "gamma": round(1 - 1 / horizon, 3),
        "lam": round(1 - 10 / horizon, 2),
    }
    if args.algo == "gail" and size > 10:
        defaults |= {"actor_lr": 3e-4, "gradient_penalty": 3.0}
        if args.bc_epochs == 0:
            defaults |= {"first_log_std": -1.5}  # wide noise alone would tell the learner from the expert
            defaults |= {"gamma": 0.97, "lam": 0.9}  # each step is judged at once, so a long horizon only adds noise
        else:  # a random policy seldom comes near the expert in so many dimensions, so start from a clone
            defaults |= {"bc_epochs": 300, "total_timesteps": min(budget, 400_000)}
    return defaults


# ---- The policy and the critic ----


def mlp(inputs: int, units: int, layers: int, outputs: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    net = nn.Sequential()
    for _ in range(layers):
        net.extend([nn.Linear(inputs, units), activation()])
        inputs = units
    return net.append(nn.Linear(inputs, outputs))


class Network(nn.Module):
    """An MLP on the observation and, with --rnn, on an LSTM's summary of the episode so far. The state is [h, c]."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        memory_size = args.units if args.rnn else 0
        self.state_size = 2 * memory_size
        self.lstm = nn.LSTM(inputs, memory_size) if args.rnn else None
        self.mlp = mlp(inputs + memory_size, args.units, 2, outputs)

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Consecutive steps of one episode. (R, O), (S,) -> (R, outputs), and the state after them"""
        if self.lstm is None:
            return self.mlp(obs), state
        memory, (h, c) = self.lstm(obs, lstm_state(state))
        return self.mlp(torch.cat([obs, memory], -1)), torch.cat([h[0], c[0]])

    def step(self, obs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """One step of each of N episodes. (N, O), (N, S) -> (N, outputs), (N, S)"""
        if self.lstm is None:
            return self.mlp(obs), states
        memory, (h, c) = self.lstm(obs[None], lstm_state(states))
        return self.mlp(torch.cat([obs, memory[0]], -1)), torch.cat([h[0], c[0]], -1)

    def unroll(self, obs: Tensor, first: Tensor, states: Tensor) -> Tensor:
        """Several sequences end to end, each starting from the state at its `first` step. (R, O), (R,), (R, S)"""
        if self.lstm is None:
            return self.mlp(obs)
        sizes = lengths(first)
        padded = nn.utils.rnn.pad_sequence(list(obs.split(sizes)))
        memory, _ = self.lstm(padded, lstm_state(states[first]))
        memory = torch.cat([memory[:size, index] for index, size in enumerate(sizes)])
        return self.mlp(torch.cat([obs, memory], -1))


def lstm_state(state: Tensor) -> tuple[Tensor, Tensor]:
    """[h, c] as nn.LSTM takes them. (..., S) -> two of (1, ..., S / 2)"""
    h, c = state[None].chunk(2, -1)
    return h.contiguous(), c.contiguous()


def lengths(first: Tensor) -> list[int]:
    """The lengths of the sequences that begin wherever `first` is true."""
    return np.diff([*first.nonzero().flatten().tolist(), len(first)]).tolist()


class OneHot(Categorical):
    """torch's OneHotCategorical checks its arguments whatever it is told, which makes the host wait for a GPU."""

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits).sum(-1)

    @property
    def mode(self) -> Tensor:
        return F.one_hot(self.logits.argmax(-1), self.logits.shape[-1]).float()


def distribution(outputs: Tensor, log_std: Tensor | None) -> Distribution:
    if log_std is None:
        return OneHot(logits=outputs, validate_args=False)
    return Independent(Normal(outputs, log_std.exp(), validate_args=False), 1, validate_args=False)


class Policy(nn.Module):
    """A Gaussian whose σ does not depend on the state, or a categorical. Every network shares its `moments`."""

    def __init__(self, obs_size: int, actions: common.BoxActions | common.DiscreteActions, args: Args) -> None:
        super().__init__()
        self.actions = actions
        self.sampled = args.eval_sampled
        self.moments = Moments((obs_size,))
        self.net = Network(obs_size, actions.size, args)
        self.net.mlp[-1].get_parameter("weight").data.mul_(0.1)  # start near the middle of the actions
        continuous = isinstance(actions, common.BoxActions)
        self.log_std = nn.Parameter(torch.full((actions.size,), args.first_log_std)) if continuous else None

    def distribution(self, outputs: Tensor) -> Distribution:
        return distribution(outputs, self.log_std)

    def noise(self, steps: int) -> Tensor:
        """Added to the outputs, it gives draws from `distribution`: Gaussian noise, or Gumbel noise for an argmax."""
        if self.log_std is None:
            return -(-torch.rand(steps, self.actions.size).log()).log()
        return torch.randn(steps, self.actions.size) * self.log_std.detach().exp().cpu()

    def act(self, obs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Greedy or sampled actions, in the environment's units. (N, O), (N, S)"""
        outputs, states = self.net.step(self.moments.standardise(obs), states)
        if self.sampled:
            outputs = outputs + self.noise(len(obs)).to(outputs)
        return self.actions.to_env(outputs), states

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What --export writes."""
        actions, states = self.act(common.flat(obs)[None], state[None])
        return actions[0], states[0]


# ---- The discriminator, and the reward that it gives ----


def discriminator_inputs(rows: Tensors, absorbed: int = 0) -> Tensor:
    """[s, clipped a, 0] for each transition, and then [0, 0, 1], the absorbing state, `absorbed` times."""
    action = rows.get("executed", rows["action"])  # PPO keeps to its own sample, even where that was overruled
    real = F.pad(torch.cat([rows["obs"], action.clamp(-1, 1)], -1), (0, 1))
    absorbing = F.pad(real.new_ones(absorbed, 1), (real.shape[1] - 1, 0))
    return torch.cat([real, absorbing])


def discriminator_loss(discriminator: nn.Module, expert: Tensor, learner: Tensor, args: Args) -> tuple[Tensor, Tensors]:
    """½ mean_E softplus(-ℓ) + ½ mean_π softplus(ℓ) - c_H H(D) + c_gp |∇ℓ(x̂)|², where D = sigmoid(ℓ) means "expert".

    The first two terms are minimised at ℓ = log(ρ_E / ρ_π). x̂ interpolates between an expert and a policy sample.
    """
    logits = discriminator(torch.stack([expert, learner]))
    cross_entropy = 0.5 * F.softplus(-logits[0]).mean() + 0.5 * F.softplus(logits[1]).mean()
    entropy = (F.softplus(logits) - logits * logits.sigmoid()).mean()

    between = torch.lerp(learner, expert, torch.rand_like(expert[:, :1])).requires_grad_()
    (slope,) = torch.autograd.grad(discriminator(between).sum(), between, create_graph=True)
    penalty = slope[:, :-1].square().sum(-1).mean()  # the flag is free, or absorbing would pay like the mean state

    loss = cross_entropy - args.discriminator_entropy * entropy + args.gradient_penalty * penalty
    accuracies = {"charts/expert_accuracy": logits[0] > 0, "charts/policy_accuracy": logits[1] < 0}
    return loss, {tag: right.float().mean() for tag, right in accuracies.items()}


def learned_reward(logits: Tensor, form: str) -> Tensor:
    u = logits.clamp(-10, 10)
    return {"softplus": F.softplus(u), "logit": u, "logd": -F.softplus(-u)}[form]


# ---- The generator: PPO ----


def make_rollout(steps: list[Tensors], policy: Policy) -> Tensors:
    """The on-policy buffer: R steps of N environments, as N R rows ordered by environment and then by time.

    A step has the columns of `GAIL.explore`, and `reward`, `next_obs`, `start`, `terminal` and `ended`.
    `start` and `ended` mark an episode's first and last steps. `first` and `end` mark those and the rollout's cuts.
    """
    device = policy.moments.mean.device
    rollout = {name: torch.stack([step[name] for step in steps], 1).flatten(0, 1).to(device) for name in steps[0]}
    if policy.log_std is None:
        for name in rollout.keys() & {"action", "executed"}:
            rollout[name] = F.one_hot(rollout[name].argmax(-1), policy.actions.size).float()
    rollout["obs"] = policy.moments.standardise(rollout["raw_obs"])
    rollout["next_obs"] = policy.moments.standardise(rollout["next_obs"])

    rollout["first"] = rollout["start"].clone()
    rollout["first"][:: len(steps)] = True
    rollout["end"] = rollout["first"].roll(-1)
    return rollout


@torch.no_grad()
def estimate_values(critic: Network, rollout: Tensors, states: Tensor) -> tuple[Tensors, Tensor]:
    """V(s_t), V(the true next observation), and the critic's state at each sequence's start.

    `states` (N, S) are the critic's before the rollout. Those after it are returned too.
    """
    count = len(rollout["obs"])
    if critic.lstm is None:
        value = critic.mlp(rollout["obs"])[:, 0]
        next_value = critic.mlp(rollout["next_obs"])[:, 0]
        return {"value": value, "next_value": next_value, "critic_state": value.new_zeros(count, 0)}, states

    carried = list(states)
    columns: dict[str, list[Tensor]] = {"value": [], "next_value": [], "critic_state": []}
    for rows in torch.arange(count).split(lengths(rollout["first"])):
        env = int(rows[0]) * len(carried) // count
        before = carried[env] * ~rollout["start"][rows[0]]
        value, carried[env] = critic(rollout["obs"][rows], before)
        beyond, _ = critic(rollout["next_obs"][rows[-1:]], carried[env])  # the state does not keep this look ahead

        columns["value"].append(value[:, 0])
        columns["next_value"] += [value[1:, 0], beyond[0]]
        columns["critic_state"].append(before.expand(len(rows), -1))
    return {name: torch.cat(parts) for name, parts in columns.items()}, torch.stack(carried)


def advantages(rollout: Tensors, absorbing_reward: Tensor | float, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation (GAE): A_t = δ_t + γλ A_{t+1} in an episode, δ_t = r_t + γ V⁺_t - V(s_t).

    V⁺ is the next value, also at a time limit. After a termination it is the absorbing state's reward, for ever.
    """
    next_values = torch.where(rollout["terminal"], absorbing_reward / (1 - gamma), rollout["next_value"])
    deltas = rollout["reward"] + gamma * next_values - rollout["value"]

    advantage = 0.0
    backwards = []
    for delta, end in zip(reversed(deltas.tolist()), reversed(rollout["end"].tolist()), strict=True):
        advantage = delta if end else delta + gamma * lam * advantage
        backwards.append(advantage)
    return deltas.new_tensor(backwards[::-1])


def policy_loss(new: Distribution, old: Distribution, batch: Tensors, beta: float, args: Args) -> Tensor:
    """-mean of min(ρA, clip(ρ, 1 ± ε) A), or of ρA - β KL(π_old ‖ π), with ρ = π / π_old on the unclipped action."""
    ratio = (new.log_prob(batch["action"]) - batch["log_prob"]).exp()
    advantage = batch["advantage"]
    if args.generator == "ppo_clip":
        objective = torch.minimum(ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage)
    else:
        objective = ratio * advantage - beta * kl_divergence(old, new)

    if args.entropy_bonus:
        objective = objective + args.entropy_bonus * new.entropy()
    return -objective.mean()


def adapt_beta(beta: float, kl: float, target: float) -> float:
    if kl > 1.3 * target:
        return min(beta * 1.5, 1e4)
    if kl < 0.7 * target:
        return max(beta / 1.5, 1e-4)
    return beta


def minibatches(rows: Tensors, args: Args) -> Iterator[Tensors]:
    """One shuffled epoch. A recurrent network gets whole sequences."""
    count = len(rows["first"])
    groups = list(torch.randperm(count, device=rows["first"].device).split(args.batch_size))
    if args.rnn:
        sequences = torch.arange(count).split(lengths(rows["first"]))
        groups = []
        for index in torch.randperm(len(sequences)).tolist():
            if groups and len(groups[-1]) < args.batch_size:
                groups[-1] = torch.cat([groups[-1], sequences[index]])
            else:
                groups.append(sequences[index])

    for group in groups:
        yield {name: column.index_select(0, group.to(column.device)) for name, column in rows.items()}


# ---- One iteration ----


@dataclass
class Progress:
    """What a checkpoint needs beside the networks, the optimisers and the open episode."""

    surrogate_return: list[float]  # so far, of each environment's episode
    standardised: bool = False
    cloning_epochs: int = 0
    iterations: int = 0
    silent_iterations: int = 0  # the first so many, before a reward varied or an episode terminated
    beta: float = 1.0
    scores: dict[str, float] = field(default_factory=dict)  # of the demonstrations, for the result

    def state_dict(self) -> dict[str, Any]:
        return vars(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)


class GAIL(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.progress = Progress(surrogate_return=[0.0] * args.num_envs)
        obs_size = common.vector_size(observation_space)
        if args.action_range:  # also in an environment that scores the clone later
            action_space = data.box_of(args.action_range, action_space)
        actions = common.make_actions(action_space)
        require(args.subsample == 1 or not args.rnn, "--rnn needs whole episodes, so it cannot go with --subsample.")
        require(not (args.dataset_weights and args.rnn), "--dataset-weights repeats single steps, so not with --rnn.")
        require(cloning_epochs(args) >= 0, "--bc-epochs must be at least 0.")
        require(cloning_epochs(args) > 0 or args.algo != "bc", "--algo bc needs --bc-epochs of at least 1.")

        self.policy = Policy(obs_size, actions, args)
        self.critic = Network(obs_size, 1, args)
        self.discriminator = mlp(obs_size + actions.size + 1, args.units, 2, 1, nn.ReLU)
        self.reward_moments = Moments(())
        self.to(device)

        self.optimizers = {
            "cloning": torch.optim.Adam(self.policy.parameters(), args.bc_lr, fused=True),
            "policy": torch.optim.Adam(self.policy.parameters(), args.actor_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.parameters(), args.critic_lr, fused=True),
            "discriminator": torch.optim.Adam(self.discriminator.parameters(), args.discriminator_lr, fused=True),
        }
        self.policy_loss = torch.compile(policy_loss, disable=not args.compile)

    @torch.inference_mode()
    def explore(self, obs: Tensor, states: Tensor, noise: Tensor) -> tuple[Tensors, Tensor]:
        """A step's columns, and the next states. `policy.actions.to_env` takes its action. (N, O), (N, S), (N, A)"""
        outputs, next_states = self.policy.net.step(self.policy.moments.standardise(obs), states)
        return {"raw_obs": obs, "state": states, "outputs": outputs, "action": outputs + noise}, next_states

    def update(
        self, rollout: Tensors, expert: Tensor, critic_states: Tensor, hold_policy: bool = False
    ) -> tuple[Tensors, Tensor]:
        """Train the discriminator, then run PPO on its reward. Returns metrics, and the critic's next states (N, S)."""
        metrics: Tensors = {}
        if self.args.algo == "gail":
            metrics |= self.update_discriminator(expert, rollout)
            rewards, absorbing_reward = self.rewards(rollout)
            metrics |= surrogate_return(rewards, rollout, self.progress.surrogate_return)
        else:
            rewards = rollout["reward"]
            absorbing_reward = 0.0

        self.reward_moments.track(rewards)
        values, critic_states = estimate_values(self.critic, rollout, critic_states)
        rollout = rollout | values | {"reward": self.in_critic_units(rewards)}
        advantage = advantages(rollout, self.in_critic_units(absorbing_reward), self.args.gamma, self.args.lam)
        metrics |= self.update_generator(rollout, advantage, hold_policy)
        self.progress.iterations += 1
        return metrics, critic_states

    def update_discriminator(self, expert: Tensor, rollout: Tensors) -> Tensors:
        args = self.args
        learner = discriminator_inputs(rollout, absorbed=1)
        real = len(learner) - 1
        absorbed = rollout["terminal"].sum() if args.absorbing else 0  # the last row is drawn as if it were this many
        for _ in range(args.discriminator_steps):
            expert_batch = expert[torch.randint(len(expert), (args.batch_size,), device=self.device)]
            draws = torch.randint(2**62, (args.batch_size,), device=self.device) % (real + absorbed)
            learner_batch = learner[draws.clamp(max=real)]
            loss, metrics = discriminator_loss(self.discriminator, expert_batch, learner_batch, args)
            metrics |= self.descend("discriminator", loss)
        return metrics

    @torch.no_grad()
    def rewards(self, rollout: Tensors) -> tuple[Tensor, Tensor | float]:
        """The learned reward of each row, and of the absorbing state."""
        logits = self.discriminator(discriminator_inputs(rollout, absorbed=1))[:, 0]
        rewards = learned_reward(logits, self.args.reward_form)
        absorbing_reward = rewards[-1] if self.args.absorbing else 0.0
        return rewards[:-1], absorbing_reward

    def in_critic_units(self, reward: Tensor | float) -> Tensor:
        """A shift and scale that the absorbing state shares changes no decision, and keeps the values small."""
        moments = self.reward_moments
        return (reward - moments.mean) / torch.hypot(moments.mean, moments.std)

    def update_generator(self, rollout: Tensors, advantage: Tensor, hold_policy: bool) -> Tensors:
        args = self.args
        policy = self.policy
        old_log_std = None if policy.log_std is None else policy.log_std.detach().clone()
        rows = {name: rollout[name] for name in ("obs", "first", "action", "outputs", "state", "critic_state")}
        rows["log_prob"] = distribution(rollout["outputs"], old_log_std).log_prob(rollout["action"])
        rows["target"] = advantage + rollout["value"]
        rows["advantage"] = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

        metrics: Tensors = {}
        for _ in range(args.epochs):
            for batch in minibatches(rows, args):
                values = self.critic.unroll(batch["obs"], batch["first"], batch["critic_state"])[:, 0]
                metrics |= self.descend("critic", 0.5 * F.mse_loss(values, batch["target"]), args.max_grad_norm)
                if not hold_policy:
                    new = policy.distribution(policy.net.unroll(batch["obs"], batch["first"], batch["state"]))
                    old = distribution(batch["outputs"], old_log_std)
                    loss = self.policy_loss(new, old, batch, self.progress.beta, args)
                    metrics |= self.descend("policy", loss, args.max_grad_norm)

        with torch.no_grad():
            new = policy.distribution(policy.net.unroll(rows["obs"], rows["first"], rows["state"]))
            metrics["losses/kl"] = kl_divergence(distribution(rows["outputs"], old_log_std), new).mean()
            metrics["losses/entropy"] = new.entropy().mean()
        if args.generator == "ppo_kl" and not hold_policy:
            self.progress.beta = adapt_beta(self.progress.beta, metrics["losses/kl"].item(), args.target_kl)
            metrics["charts/beta"] = torch.tensor(self.progress.beta)

        unexplained = advantage.var(correction=0) / (rows["target"].var(correction=0) + 1e-12)
        return metrics | {"losses/explained_variance": 1 - unexplained}

    def descend(self, name: str, loss: Tensor, max_norm: float | None = None) -> Tensors:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        loss.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
        optimizer.step()
        return {f"losses/{name}": loss.detach()}


def surrogate_return(rewards: Tensor, rollout: Tensors, sums: list[float]) -> Tensors:
    """The learned return's mean over the episodes that ended here. `sums` carries each environment's to the next."""
    returns = []
    columns = zip(rewards.tolist(), rollout["start"].tolist(), rollout["ended"].tolist(), strict=True)
    for row, (reward, start, ended) in enumerate(columns):
        env = row * len(sums) // len(rewards)
        sums[env] = reward if start else sums[env] + reward
        if ended:
            returns.append(sums[env])
    return {"charts/surrogate_return": torch.tensor(returns).mean()} if returns else {}


# ---- The loop ----


def learn(agent: GAIL, env: common.Recorder, run: common.Run, args: Args) -> None:
    demos = data.Demonstrations(env, args, needed=args.algo == "gail" or cloning_epochs(args) > 0)
    run.recording = demos.labels
    envs = common.Envs(env, args)
    zeros = torch.zeros(len(envs), agent.critic.state_size, device=agent.device)
    memory = common.Memory(state=zeros, critic_state=zeros)
    run.initialise(agent, args.init, Moments)
    run.start(envs, agent, None, demos.files, demos=demos, player=memory, progress=agent.progress, **agent.optimizers)
    if run.result:
        return

    with envs.preparing(run.step):
        demos.gather(after_each=run.checkpoint)
        standardise(agent, demos, envs, run)
        expert = expert_rows(demos, agent.policy, args, agent.device) if demos.rows else {}
        clone(agent, expert, envs, run)
    if args.algo == "bc":
        return
    expert_inputs = expert_samples(expert, demos, args) if expert else torch.empty(0)

    progress = agent.progress
    while run.step < args.total_timesteps:
        if args.anneal_lr:
            agent.optimizers["policy"].param_groups[0]["lr"] = args.actor_lr * (1 - run.step / args.total_timesteps)
        rollout = collect(agent, envs, memory, min(args.rollout_steps, args.total_timesteps - run.step), run)
        if args.algo == "gail" and not args.absorbing and rollout["terminal"].any():
            warnings.warn("With --no-absorbing, the reward's sign alone favours long or short episodes.", stacklevel=1)

        warming_up = cloning_epochs(args) > 0 and progress.iterations < args.warmup_iterations
        too_few = args.init is not None and run.step < args.rollout_steps  # to improve on a trained policy
        is_silent = args.algo == "rl" and progress.silent_iterations == progress.iterations and not has_signal(rollout)
        progress.silent_iterations += is_silent
        hold_policy = warming_up or too_few or is_silent
        metrics, memory["critic_state"] = agent.update(rollout, expert_inputs, memory["critic_state"], hold_policy)
        if not demos.rows:  # nothing showed where a good policy goes, so the statistics follow the learner
            agent.policy.moments.track(rollout["raw_obs"])

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()

    if is_seeking(progress):
        common.say("No reward varied and no episode terminated, so PPO had nothing to learn from. Shape the reward.")
    elif not agent.optimizers["policy"].state:
        wait = "it waits --warmup-iterations after cloning, and a whole rollout after --init"
        common.say(f"PPO made no update to the policy: {wait}. Raise --total-timesteps.")


def has_signal(rollout: Tensors) -> bool:
    """Until one has, the advantages are the critic's own errors. Normalised, they would collapse the policy."""
    return bool(rollout["terminal"].any() or rollout["reward"].min() < rollout["reward"].max())


def is_seeking(progress: Progress) -> bool:
    return progress.silent_iterations == progress.iterations > 0


def held(noise: Tensor) -> Tensor:
    """Each environment keeps a draw for 1 to 16 steps, since independent noise seldom gets a body far. (R, N, A)"""
    steps, count, _ = noise.shape
    spans = 2 ** torch.randint(5, (count,))
    return noise[torch.arange(steps)[:, None] // spans * spans, torch.arange(count)]


def collect(agent: GAIL, envs: common.Envs, memory: common.Memory, budget: int, run: common.Run) -> Tensors:
    """A rollout of `budget` steps, rounded up to as many in each environment. An episode may go on into the next."""
    count = len(envs) * math.ceil(budget / len(envs))
    noises = agent.policy.noise(count).unflatten(0, (-1, len(envs)))
    if is_seeking(agent.progress):
        noises = held(noises)

    steps = []
    for noise in noises.to(agent.device):
        if envs.exclusive and run.evaluation_due():  # it needs an episode's end, which is seldom a rollout's
            run.log_evaluation(common.validate(make_player(agent), agent.args, envs))
        if envs.reset():
            memory["state"] = memory["state"] * ~envs.first[:, None].to(agent.device)

        step, memory["state"] = agent.explore(envs.vectors(agent.device), memory["state"], noise)
        step["start"] = envs.first
        envs.step(agent.policy.actions.to_env(step["action"]))
        step["executed"] = envs.executed(step["action"], agent.policy.actions.from_env)
        step |= {"reward": envs.reward, "next_obs": envs.vectors(), "terminal": envs.terminated, "ended": envs.ended}
        steps.append(step)

        run.step += len(envs)
        run.log_episodes(envs)
    return make_rollout(steps, agent.policy)


def make_player(agent: GAIL) -> common.Player:
    def act(envs: common.Batch, states: Tensor) -> tuple[Tensor, Tensor]:
        return agent.policy.act(envs.vectors(agent.device), states)

    return common.Player(act, torch.zeros(agent.policy.net.state_size, device=agent.device), alone=agent.policy.sampled)


# ---- Before step 1: observation statistics, and the expert's transitions ----


def standardise(agent: GAIL, demos: data.Demonstrations, envs: common.Envs | None, run: common.Run) -> None:
    """Fit the observation statistics. The expert's states and a random policy's count equally."""
    if agent.progress.standardised:
        return
    if envs is not None and not agent.policy.moments.inherited:
        agent.policy.moments.track(random_states(agent, envs))
    if demos.rows:
        agent.policy.moments.track(demos.rows["obs"][subsampled(demos, agent.args)])
        agent.progress.scores = demos.summary()
        run.log({f"charts/{name}": value for name, value in agent.progress.scores.items()})
    agent.progress.standardised = True


def random_states(agent: GAIL, envs: common.Envs) -> Tensor:
    actions = agent.policy.actions
    rounds = math.ceil(agent.args.random_steps / len(envs))
    seen = []
    envs.abandon()
    for draws in 2 * torch.rand(rounds, len(envs), actions.size, device=agent.device) - 1:
        envs.reset()
        seen.append(envs.vectors())
        envs.step(actions.to_env(draws))
    envs.abandon()
    return torch.cat(seen)


def subsampled(demos: data.Demonstrations, args: Args) -> Tensor:
    """Which rows may be learned from: every k-th of each episode, from a random offset."""
    k = args.subsample
    offsets = np.random.default_rng(args.seed)
    sizes = lengths(demos.rows["end"].roll(1))
    return torch.cat([torch.arange(size) % k == int(offsets.integers(min(k, size))) for size in sizes])


def expert_rows(demos: data.Demonstrations, policy: Policy, args: Args, device: torch.device | str) -> Tensors:
    """Subsampled and standardised, with clipped actions."""
    rows = {name: column.to(device) for name, column in demos.rows.items()}
    first = rows["end"].roll(1)
    drawn = demos.drawn()
    kept = drawn[subsampled(demos, args)[drawn]]

    obs = policy.moments.standardise(rows["obs"])
    action = policy.actions.from_env(rows["action"])
    return {"obs": obs[kept], "action": action[kept], "first": first[kept]}


def expert_samples(expert: Tensors, demos: data.Demonstrations, args: Args) -> Tensor:
    """A kept transition also stands for those that --subsample dropped, or terminations would seem more frequent."""
    copies = round(len(demos.drawn()) / len(expert["obs"]))
    rows = {name: torch.cat([column] * copies) for name, column in expert.items()}
    absorbed = demos.terminations() if args.absorbing else 0
    return discriminator_inputs(rows, absorbed)


# ---- Behaviour cloning: alone, or before PPO ----


def cloning_loss(policy: Policy, batch: Tensors) -> Tensor:
    """The negative log-likelihood of the expert's actions, -mean log π(a_E | s_E)."""
    states = batch["obs"].new_zeros(len(batch["obs"]), policy.net.state_size)
    outputs = policy.net.unroll(batch["obs"], batch["first"], states)
    return -policy.distribution(outputs).log_prob(batch["action"]).mean()


def cloning_epochs(args: Args) -> int:
    if args.bc_epochs is not None:
        return args.bc_epochs
    if args.algo == "bc":
        return 200
    if args.algo == "rl" and (args.dataset or args.expert):
        return 100
    return 0


def clone(agent: GAIL, expert: Tensors, envs: common.Envs | None, run: common.Run) -> None:
    """Fit the policy to the expert's actions, and keep it as bc.pt."""
    args = agent.args
    progress = agent.progress
    while progress.cloning_epochs < cloning_epochs(args):
        for batch in minibatches(expert, args):
            metrics = agent.descend("cloning", cloning_loss(agent.policy, batch))
        common.require_finite(metrics, run.step)
        progress.cloning_epochs += 1
        if args.algo == "bc":
            run.step += 1  # with nothing after it, a step is an epoch

        if progress.cloning_epochs == cloning_epochs(args):
            run.log(metrics)
            run.keep("bc.pt")
            if envs is not None and args.algo != "bc":
                hand_over(agent, envs, run)
        run.checkpoint()


def hand_over(agent: GAIL, envs: common.Envs, run: common.Run) -> None:
    """From cloning to PPO. The clone is the first candidate for best.pt."""
    if agent.args.eval_every:
        run.log_evaluation(common.validate(make_player(agent), agent.args, envs))
    if agent.policy.log_std is not None:
        agent.policy.log_std.data.clamp_(min=-1.5)  # a cloned policy's σ is too small to explore


def evaluate_clone(agent: GAIL, run: common.Run, args: Args) -> dict[str, float]:
    """Where PPO went on from a clone, what `--evaluate bc.pt` gives."""
    path = run.dir / "bc.pt"
    went_on = args.algo != "bc" and agent.progress.cloning_epochs > 0
    if not (went_on and path.exists()):
        return {}
    cloned = copy.deepcopy(agent)
    common.load_weights(cloned, path)
    scores = common.evaluate(make_player(cloned), replace(args, render=False))
    return {"bc_return_mean": scores["return_mean"]}


# ---- Normalisation ----


class Moments(nn.Module):
    """The mean and standard deviation of several batches, each batch counting equally."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.ones(shape))

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.std <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = bool(self.count) and not constant.all()
        if self.inherited:
            own_size = self.mean.abs() + (self.mean == 0)
            self.std.copy_(torch.where(constant, own_size, self.std))

    def track(self, rows: Tensor) -> None:
        if self.inherited:
            return
        var, mean = torch.var_mean(rows.cpu().double(), 0, correction=0)  # MPS has no doubles
        old_mean = self.mean.cpu().double()
        old_std = self.std.cpu().double()
        share = 1 / int(self.count.add_(1))
        var = share * var + (1 - share) * (old_std.square() + share * (mean - old_mean).square())
        mean = old_mean + share * (mean - old_mean)
        self.mean.copy_(mean.float())
        self.std.copy_(var.sqrt().maximum(1e-6 * mean.abs()).clamp(min=1e-12).float())  # never magnify rounding errors

    def standardise(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)


# ---- The command line ----


def clone_alone(args: Args, run: common.Run) -> dict[str, float]:
    """With no environment. The spaces are the data's, or under --evaluate the checkpoint's."""
    if args.evaluate:
        env = common.Recorder(spaces_in(args.evaluate, args))
        agent = run.build(GAIL, env.observation_space, env.action_space, args)
        run.load(agent, args.evaluate)
    else:
        episodes = data.read(args, images=False)
        problem = f"--algo {args.algo} acts in an environment, and this --dataset names none."
        require(args.algo == "bc", f"{problem} Pass --env, or --algo bc, which needs none.")
        env = common.Recorder(data.NoEnv.around(episodes))
        args = replace(args, action_range=args.action_range or data.range_of(env.action_space))
        run.args = args
        agent = run.build(GAIL, env.observation_space, env.action_space, args)
        demos = data.Demonstrations(env, args, episodes=episodes)
        run.recording = demos.labels
        run.initialise(agent, args.init, Moments)
        run.start(env, agent, None, demos.files, progress=agent.progress, **agent.optimizers)
        if not run.result:
            standardise(agent, demos, None, run)
            clone(agent, expert_rows(demos, agent.policy, args, agent.device), None, run)

    common.say("There is no environment, so the policy cannot be scored. Name one with --env.")
    run.finish(agent.progress.scores)
    facts = {"state_size": agent.policy.net.state_size, **agent.policy.actions.facts}
    return common.conclude(run, env, make_player(agent), agent.policy, facts, plot="losses/cloning")


def spaces_in(checkpoint: Path, args: Args) -> data.NoEnv:
    """Those of a clone that was trained with no environment."""
    policy = common.read_checkpoint(checkpoint)["networks"]["policy"]
    outputs = torch.ones(len(policy["net.mlp.4.bias"]))
    env = data.NoEnv(len(policy["moments.mean"]), -outputs, outputs)
    env.action_space = data.box_of(args.action_range, env.action_space) if args.action_range else Discrete(len(outputs))
    return env


def train(args: Args) -> dict[str, float]:
    args = data.choose_env(common.resolve(args), default="Pendulum-v1")
    common.check_rendering(args, data.make_env)

    budget = cloning_epochs(args) if args.algo == "bc" else args.total_timesteps
    with common.Run(args, budget, files=["bc.pt"]) as run:
        if not args.env:
            return clone_alone(args, run)
        with data.make_env(args) as env:
            if args.algo != "bc":
                run.choose(task_defaults(env, args))
            agent = run.build(GAIL, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            scores = common.evaluate(player, args)
            run.finish(scores | agent.progress.scores | evaluate_clone(agent, run, args))
        facts = {"state_size": agent.policy.net.state_size, **agent.policy.actions.facts}
        data_return = agent.progress.scores.get("demo_return_mean")
        return common.conclude(run, env, player, agent.policy, facts, data_return=data_return)


if __name__ == "__main__":
    train(common.parse_args(Args))
