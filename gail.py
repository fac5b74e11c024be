"""GAIL: learn from demonstrations alone, by rewarding whatever a discriminator mistakes for the expert.

    python gail.py                                           # Pendulum from a scripted expert, in half a minute
    python gail.py --env CartPole-v1 --demos my_demos.npz
    python gail.py --algo rl                                 # plain PPO; with demonstrations, cloning and then PPO

Papers: Ho and Ermon, Generative Adversarial Imitation Learning, NeurIPS 2016, https://arxiv.org/abs/1606.03476;
Schulman et al., Proximal Policy Optimization Algorithms, https://arxiv.org/abs/1707.06347; and for absorbing states
and the gradient penalty, Kostrikov et al., Discriminator-Actor-Critic, ICLR 2019, https://arxiv.org/abs/1809.02925.
Departures from the first (docs/gail.md has the reasons):
- PPO takes the place of TRPO, and D is the probability of the expert, not of the policy.
- The discriminator takes several steps a round, with a gradient penalty. A terminated episode is absorbed.

The file reads: networks, discriminator, generator, update, loop. Demonstrations and environment plumbing follow.
Shapes: R rows, one per step; O observation, A action, S recurrent state (0 without --rnn).
"""

from __future__ import annotations

import copy
import importlib
import json
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import h5py
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from scipy.special import expit
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, OneHotCategorical, kl_divergence

import common
from common import Count, Discount, Fraction, NonNegative, Positive, Whole, require

Tensors = dict[str, Tensor]


@dataclass
class Args(common.RunArgs):
    """GAIL. Rerun a command to continue its run."""

    env: str = "Pendulum-v1"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"g": 9.81}'
    seed: Whole = 1  # on a CPU, the same seed gives the same weights
    total_timesteps: Count = 100_000  # the budget, in environment steps
    eval_every: Whole = 25_000  # steps between evaluations; 0 is only at the end, one environment at a time
    algo: Literal["gail", "rl"] = "gail"  # rl has no discriminator, and learns from the environment's reward

    # Demonstrations
    demos: str = ""  # an HDF5 or .npz file, or a Minari dataset's id or folder
    expert: str = ""  # or else play module:function or FILE.pt2; by default a scripted one, or info["expert_action"]
    num_demos: Whole = 0  # episodes to use; 0 is all of a file's, or 20 of an expert's
    subsample: Count = 1  # keep one row in this many
    random_steps: Count = 1000  # steps of random actions, whose states join the expert's in standardising

    # Cloning them first
    bc_epochs: int | None = None  # passes of behaviour cloning; None is 0, or 100 for rl with --demos or --expert
    bc_lr: Positive = 1e-3  # Adam's rate for cloning
    warmup_iterations: Whole = 5  # after cloning, the policy waits this long for the critic and the discriminator

    # The discriminator
    reward_form: Literal["softplus", "logit", "logd"] = "softplus"  # -log(1 - D), log D - log(1 - D), or log D
    absorbing: bool = True  # a terminated episode goes on in a state whose reward is learned too
    discriminator_steps: Count = 8  # per iteration, each on a batch of both classes
    discriminator_lr: Positive = 2e-3  # Adam's rate for it
    gradient_penalty: NonNegative = 0.1  # c_gp, the weight of its squared slope between the classes
    discriminator_entropy: NonNegative = 0.0  # c_H, the weight of a bonus for being unsure

    # The generator
    generator: Literal["ppo_clip", "ppo_kl"] = "ppo_clip"  # PPO with a clipped ratio, or with an adaptive KL penalty
    rollout_steps: Count = 1024  # environment steps per iteration
    epochs: Count = 10  # passes over each rollout
    batch_size: Count = 256  # rows per update, of every network; --rnn rounds it up to whole episodes
    gamma: Discount = 0.98  # γ, the discount
    lam: Fraction = 0.8  # λ of the advantage estimate
    clip: Positive = 0.2  # ε of ppo_clip
    target_kl: Positive = 0.01  # d* of ppo_kl
    entropy_bonus: NonNegative = 0.01  # c_ent, the weight of the policy's entropy
    policy_lr: Positive = 2e-3  # Adam's rate for the policy
    anneal_lr: bool = True  # lower that rate to 0 over the budget
    critic_lr: Positive = 3e-3  # Adam's rate for the critic
    max_grad_norm: Positive = 0.5  # the policy's and the critic's gradients are clipped to this norm

    # Sizes
    units: Count = 64  # width of every hidden layer
    rnn: bool = False  # give the policy and the critic an LSTM each
    first_log_std: float = 0.0  # log σ of Box actions at the start, where the bounds are ±1


SCRIPTED = {"Pendulum-v1": "pendulum", "CartPole-v1": "cartpole", "Acrobot-v1": "acrobot"}  # in folio_envs.experts


# ---- The policy and the critic ----


def mlp(inputs: int, units: int, layers: int, outputs: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    sizes = [inputs] + [units] * layers
    hidden = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), activation())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs))


class Network(nn.Module):
    """An MLP on the observation and, with --rnn, on an LSTM's summary of the episode so far. The state is [h, c]."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, args.units) if args.rnn else None
        self.state_size = 2 * args.units * args.rnn
        self.mlp = mlp(inputs + args.units * args.rnn, args.units, 2, outputs)

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Consecutive steps of one episode. (R, O), (S,) -> (R, outputs), and the state after them"""
        if self.lstm is None:
            return self.mlp(obs), state
        memory, (h, c) = self.lstm(obs, state[None].chunk(2, -1))
        return self.mlp(torch.cat([obs, memory], -1)), torch.cat([h[0], c[0]])

    def unroll(self, obs: Tensor, first: Tensor, states: Tensor) -> Tensor:
        """Several sequences end to end, each begun from the state of its `first` row. (R, O), (R,), (R, S)"""
        if self.lstm is None:
            return self.mlp(obs)
        padded = nn.utils.rnn.pad_sequence(list(obs.split(lengths(first))))
        memory, _ = self.lstm(padded, [part.contiguous() for part in states[first][None].chunk(2, -1)])
        memory = torch.cat([memory[:length, index] for index, length in enumerate(lengths(first))])
        return self.mlp(torch.cat([obs, memory], -1))


def lengths(first: Tensor) -> list[int]:
    """Of the sequences that begin at each true row."""
    return np.diff([*first.nonzero().flatten().tolist(), len(first)]).tolist()


class Policy(nn.Module):
    """A Gaussian whose σ does not depend on the state, or a categorical. Every network shares its `moments`."""

    def __init__(self, obs_size: int, actions: BoxActions | DiscreteActions, args: Args) -> None:
        super().__init__()
        self.actions, self.moments = actions, Moments((obs_size,))
        self.net = Network(obs_size, actions.size, args)
        self.net.mlp[-1].get_parameter("weight").data.mul_(0.1)  # start near the middle of the actions
        continuous = isinstance(actions, BoxActions)
        self.log_std = nn.Parameter(torch.full((actions.size,), args.first_log_std)) if continuous else None

    def distribution(self, outputs: Tensor) -> Distribution:
        if self.log_std is None:
            return OneHotCategorical(logits=outputs, validate_args=False)
        return Independent(Normal(outputs, self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def noise(self, steps: int) -> Tensor:
        """Added to the outputs, it gives draws from `distribution`: Gaussian noise, or Gumbel noise for an argmax."""
        if self.log_std is None:
            return -(-torch.rand(steps, self.actions.size).log()).log()
        return torch.randn(steps, self.actions.size) * self.log_std.exp().cpu()

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The most likely action, in the environment's units. This is what is evaluated, and what --export writes."""
        outputs, state = self.net(self.moments.standardise(obs.reshape(1, -1)), state)
        return self.actions.to_env(outputs[0]), state


def cloning_loss(policy: Policy, batch: Tensors) -> Tensor:
    """-mean log π(a_E | s_E)"""
    states = batch["obs"].new_zeros(len(batch["obs"]), policy.net.state_size)
    outputs = policy.net.unroll(batch["obs"], batch["first"], states)
    return -policy.distribution(outputs).log_prob(batch["action"]).mean()


# ---- The discriminator, and the reward that it gives ----


def discriminator_inputs(rows: Tensors, absorbed: int = 0) -> Tensor:
    """[s, clipped a, 0] for each row, and then [0, 0, 1], the absorbing state, `absorbed` times."""
    real = F.pad(torch.cat([rows["obs"], rows["action"].clamp(-1, 1)], -1), (0, 1))
    absorbing = F.pad(real.new_ones(absorbed, 1), (real.shape[1] - 1, 0))
    return torch.cat([real, absorbing])


def discriminator_loss(discriminator: nn.Module, expert: Tensor, learner: Tensor, args: Args) -> tuple[Tensor, Tensors]:
    """½ mean_E softplus(-ℓ) + ½ mean_π softplus(ℓ) - c_H H(D) + c_gp |∇ℓ(x̂)|², where D = sigmoid(ℓ) means "expert".

    The first two terms are least at ℓ = log ρ_E / ρ_π. x̂ lies at random between a row of each class.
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


@torch.no_grad()
def estimate_values(critic: Network, rollout: Tensors, state: Tensor) -> tuple[Tensors, Tensor]:
    """V(s_t), V(the true next observation), and the critic's state at each sequence's start; then its last state."""
    values, next_values, states = [], [], []
    for rows in torch.arange(len(rollout["obs"])).split(lengths(rollout["first"])):
        if rollout["start"][rows[0]]:
            state = torch.zeros_like(state)
        states.append(state.expand(len(rows), -1))

        value, state = critic(rollout["obs"][rows], state)
        beyond, _ = critic(rollout["next_obs"][rows[-1:]], state)  # the state does not keep this look ahead
        values.append(value[:, 0])
        next_values += [value[1:, 0], beyond[0]]

    columns = {"value": values, "next_value": next_values, "critic_state": states}
    return {name: torch.cat(parts) for name, parts in columns.items()}, state


def advantages(rollout: Tensors, absorbing_reward: Tensor | float, gamma: float, lam: float) -> Tensor:
    """A_t = δ_t + γλ A_{t+1} within an episode, with δ_t = r_t + γ V⁺_t - V(s_t).

    V⁺ is the next value, also at a time limit. After a termination it is the absorbing state's reward, for ever.
    """
    next_values = torch.where(rollout["terminal"], absorbing_reward / (1 - gamma), rollout["next_value"])
    deltas = rollout["reward"] + gamma * next_values - rollout["value"]

    backwards = [0.0]
    for delta, end in zip(deltas.tolist()[::-1], rollout["end"].tolist()[::-1], strict=True):
        backwards.append(delta if end else delta + gamma * lam * backwards[-1])
    return deltas.new_tensor(backwards[:0:-1])


def policy_loss(new: Distribution, old: Distribution, batch: Tensors, beta: float, args: Args) -> Tensor:
    """-mean of min(ρA, clip(ρ, 1 ± ε) A), or of ρA - β KL(π_old ‖ π), with ρ = π / π_old on the unclipped action."""
    ratio, advantage = (new.log_prob(batch["action"]) - batch["log_prob"]).exp(), batch["advantage"]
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
    return max(beta / 1.5, 1e-4) if kl < 0.7 * target else beta


def minibatches(rows: Tensors, args: Args) -> Iterator[Tensors]:
    """One shuffled pass. A recurrent network gets whole sequences."""
    count = len(rows["first"])
    groups = list(torch.randperm(count).split(args.batch_size))
    if args.rnn:
        sequences, groups = torch.arange(count).split(lengths(rows["first"])), []
        for index in torch.randperm(len(sequences)).tolist():
            has_room = groups and len(groups[-1]) < args.batch_size
            groups.append(torch.cat([groups.pop(), sequences[index]]) if has_room else sequences[index])

    for group in groups:
        yield {name: column.index_select(0, group.to(column.device)) for name, column in rows.items()}


# ---- One iteration ----


@dataclass
class Progress:
    """What a checkpoint needs beside the networks, the optimisers and the open episode."""

    standardised: bool = False
    cloning_epochs: int = 0
    iterations: int = 0
    beta: float = 1.0
    surrogate_return: float = 0.0  # of the open episode
    scores: dict[str, float] = field(default_factory=dict)  # of the demonstrations and the clone, for the result

    def state_dict(self) -> dict[str, Any]:
        return vars(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)


class GAIL(nn.Module):
    def __init__(self, env: gym.Env, args: Args, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.args, self.device, self.progress = args, device, Progress()
        obs_size, actions = observation_size(env.observation_space), make_actions(env.action_space)
        require(args.subsample == 1 or not args.rnn, "--rnn needs whole episodes, so it cannot go with --subsample.")
        require(cloning_epochs(args) >= 0, "--bc-epochs must be at least 0.")

        self.policy = Policy(obs_size, actions, args)
        self.critic = Network(obs_size, 1, args)
        self.discriminator = mlp(obs_size + actions.size + 1, args.units, 2, 1, nn.ReLU)
        self.reward_moments = Moments(())
        self.to(device)

        self.optimizers = {
            "cloning": torch.optim.Adam(self.policy.parameters(), args.bc_lr, fused=True),
            "policy": torch.optim.Adam(self.policy.parameters(), args.policy_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.parameters(), args.critic_lr, fused=True),
            "discriminator": torch.optim.Adam(self.discriminator.parameters(), args.discriminator_lr, fused=True),
        }
        self.policy_loss = torch.compile(policy_loss, disable=not args.compile)

    def update_discriminator(self, expert: Tensor, rollout: Tensors) -> Tensors:
        learner = discriminator_inputs(rollout, absorbed=int(rollout["terminal"].sum()) * self.args.absorbing)
        for _ in range(self.args.discriminator_steps):
            batches = [rows[torch.randint(len(rows), (self.args.batch_size,))] for rows in (expert, learner)]
            loss, metrics = discriminator_loss(self.discriminator, batches[0], batches[1], self.args)
            metrics |= self.descend("discriminator", loss)
        return metrics

    @torch.no_grad()
    def rewards(self, rollout: Tensors) -> tuple[Tensor, Tensor | float]:
        """The rollout's rewards, and the absorbing state's."""
        if self.args.algo == "rl":
            return rollout["reward"], 0.0
        logits = self.discriminator(discriminator_inputs(rollout, absorbed=1))[:, 0]
        rewards = learned_reward(logits, self.args.reward_form)
        return rewards[:-1], rewards[-1] * self.args.absorbing

    def in_critic_units(self, reward: Tensor | float) -> Tensor:
        """A shift and scale that the absorbing state shares changes no decision, and keeps the values small."""
        moments = self.reward_moments
        return (reward - moments.mean) / torch.hypot(moments.mean, moments.std)

    def update_generator(self, rollout: Tensors, advantage: Tensor, hold_policy: bool) -> Tensors:
        args, policy = self.args, self.policy
        old = copy.deepcopy(policy).requires_grad_(False)
        rows = {name: rollout[name] for name in ("obs", "first", "action", "outputs", "state", "critic_state")}
        rows["log_prob"] = old.distribution(rollout["outputs"]).log_prob(rollout["action"])
        rows["target"] = advantage + rollout["value"]
        rows["advantage"] = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

        metrics: Tensors = {}
        for _ in range(args.epochs):
            for batch in minibatches(rows, args):
                values = self.critic.unroll(batch["obs"], batch["first"], batch["critic_state"])[:, 0]
                metrics |= self.descend("critic", 0.5 * F.mse_loss(values, batch["target"]), args.max_grad_norm)
                if not hold_policy:
                    new = policy.distribution(policy.net.unroll(batch["obs"], batch["first"], batch["state"]))
                    loss = self.policy_loss(new, old.distribution(batch["outputs"]), batch, self.progress.beta, args)
                    metrics |= self.descend("policy", loss, args.max_grad_norm)

        with torch.no_grad():
            new = policy.distribution(policy.net.unroll(rows["obs"], rows["first"], rows["state"]))
            metrics["losses/kl"] = kl_divergence(old.distribution(rows["outputs"]), new).mean()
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
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm, foreach=True)
        optimizer.step()
        return {f"losses/{name}": loss.detach()}


# ---- The loop ----


def learn(agent: GAIL, env: common.Recorder, run: common.Run, args: Args) -> None:
    demos, player, progress = Demonstrations(args, env), Player(agent, env), agent.progress
    run.start(env, agent, None, demos.files, demos=demos, player=player, progress=progress, **agent.optimizers)
    if run.result:
        return
    expert_inputs = prepare(agent, demos, env, run)

    while run.step < args.total_timesteps:
        if args.anneal_lr:
            agent.optimizers["policy"].param_groups[0]["lr"] = args.policy_lr * (1 - run.step / args.total_timesteps)
        rollout = player.collect(min(args.rollout_steps, args.total_timesteps - run.step), run)

        metrics = agent.update_discriminator(expert_inputs, rollout) if args.algo == "gail" else {}
        rewards, absorbing_reward = agent.rewards(rollout)
        agent.reward_moments.track(rewards)
        rollout["reward"] = agent.in_critic_units(rewards)

        values, player.critic_state = estimate_values(agent.critic, rollout, player.critic_state)
        rollout |= values
        advantage = advantages(rollout, agent.in_critic_units(absorbing_reward), args.gamma, args.lam)
        warming_up = cloning_epochs(args) > 0 and progress.iterations < args.warmup_iterations
        metrics |= agent.update_generator(rollout, advantage, hold_policy=warming_up)
        progress.iterations += 1

        if not demos.rows:  # nothing showed where a good policy goes, so the statistics follow the learner
            agent.policy.moments.track(rollout["raw_obs"])
        if args.algo == "gail":
            metrics |= surrogate_return(rewards, rollout["end"], progress)
            if not args.absorbing and rollout["terminal"].any():
                warnings.warn(
                    "With --no-absorbing, the reward's sign alone favours long or short episodes.", stacklevel=1
                )

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics)
        if run.evaluation_due():
            run.log_evaluation(evaluate(agent, args))
        run.checkpoint()


def prepare(agent: GAIL, demos: Demonstrations, env: common.Recorder, run: common.Run) -> Tensor:
    """Before step 1: gather the demonstrations, standardise, and clone. Returns the discriminator's expert rows."""
    args, policy, progress = agent.args, agent.policy, agent.progress
    env.role = "preparation"
    while demos.missing():
        demos.play_episode()
        run.checkpoint()

    if not progress.standardised:  # the expert's states and a random policy's count equally
        policy.moments.track(random_observations(agent, env))
        if demos.rows:
            policy.moments.track(demos.rows["obs"])
            progress.scores = demos.summary()
            run.log({f"charts/{name}": value for name, value in progress.scores.items()})
        progress.standardised = True

    rows = demos.for_training(policy, agent.device) if demos.rows else {}
    while progress.cloning_epochs < cloning_epochs(args):
        for batch in minibatches(rows, args):
            metrics = agent.descend("cloning", cloning_loss(policy, batch))
        common.require_finite(metrics, run.step)
        progress.cloning_epochs += 1

        if progress.cloning_epochs == cloning_epochs(args):
            scores = score(agent, env)
            progress.scores["bc_return_mean"] = scores["return_mean"]
            run.log(metrics)
            run.log_evaluation(scores)
            run.keep("bc.pt")
            if policy.log_std is not None:
                policy.log_std.data.clamp_(min=-1.5)  # a clone is too sure of itself to explore
        run.checkpoint()

    env.role, env.total_steps, env.ended = "training", run.step, env.ended or run.step == 0
    if not rows:
        return torch.empty(0)
    return discriminator_inputs(rows, absorbed=int(demos.rows["terminal"].sum()) * args.absorbing)


def cloning_epochs(args: Args) -> int:
    if args.bc_epochs is not None:
        return args.bc_epochs
    return 100 if args.algo == "rl" and (args.demos or args.expert) else 0


def surrogate_return(rewards: Tensor, ends: Tensor, progress: Progress) -> Tensors:
    """The learned reward's sum, averaged over the episodes that ended in this rollout."""
    returns = []
    for reward, end in zip(rewards.tolist(), ends.tolist(), strict=True):
        progress.surrogate_return += reward
        if end:
            returns.append(progress.surrogate_return)
            progress.surrogate_return = 0.0
    return {"charts/surrogate_return": torch.tensor(returns).mean()} if returns else {}


class Player:
    """Collects rollouts from one environment. An episode that a rollout cuts goes on in the next."""

    def __init__(self, agent: GAIL, env: common.Recorder) -> None:
        self.agent, self.env = agent, env
        self.state = np.zeros(agent.policy.net.state_size, np.float32)
        self.critic_state = torch.zeros(agent.critic.state_size, device=agent.device)

    @torch.no_grad()
    def collect(self, steps: int, run: common.Run) -> Tensors:
        """`start` marks an episode's first row; `first` marks those and the rollout's."""
        env, policy = self.env, self.agent.policy
        network, to_env = in_numpy(policy)
        rows = []
        for noise in policy.noise(steps).numpy():
            start = env.ended
            if start:
                env.reset(seed=int(torch.randint(2**31, ())))
                self.state = np.zeros_like(self.state)

            obs, state = flat(env.obs), self.state
            outputs, self.state = network(obs, state)
            action = outputs + noise
            next_obs, reward, terminated, _, _ = env.step(to_env(action))
            rows.append((obs, state, outputs, action, np.float32(reward), flat(next_obs), start, terminated, env.ended))

            run.step += 1
            if env.ended:
                run.log(env.episode_metrics())

        names = ("raw_obs", "state", "outputs", "action", "reward", "next_obs", "start", "terminal", "end")
        columns = (torch.from_numpy(np.array(column)).to(self.agent.device) for column in zip(*rows, strict=True))
        rollout = dict(zip(names, columns, strict=True))
        if policy.log_std is None:
            rollout["action"] = F.one_hot(rollout["action"].argmax(-1), policy.actions.size).float()
        rollout["obs"] = policy.moments.standardise(rollout["raw_obs"])
        rollout["next_obs"] = policy.moments.standardise(rollout["next_obs"])
        rollout["first"] = rollout["start"].clone()
        rollout["first"][0] = True
        return rollout

    def state_dict(self) -> Tensors:
        return {"state": torch.from_numpy(self.state), "critic_state": self.critic_state}

    def load_state_dict(self, saved: Tensors) -> None:
        self.state, self.critic_state = saved["state"].numpy(), saved["critic_state"].to(self.agent.device)


def in_numpy(policy: Policy) -> tuple[Callable, Callable]:
    """The policy's network and `to_env`, for collecting: on one observation, NumPy is several times quicker."""
    mean, std = policy.moments.mean.numpy(force=True), policy.moments.std.numpy(force=True)
    parameters = [parameter.numpy(force=True) for parameter in policy.net.parameters()]
    *lstm, w1, b1, w2, b2, w3, b3 = parameters

    def network(obs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = np.minimum(np.maximum((obs - mean) / std, -10), 10)
        if lstm:
            h, c = state.reshape(2, -1)
            i, f, g, o = (lstm[0] @ x + lstm[1] @ h + lstm[2] + lstm[3]).reshape(4, -1)
            c = expit(f) * c + expit(i) * np.tanh(g)
            h = expit(o) * np.tanh(c)
            x, state = np.concatenate([x, h]), np.concatenate([h, c])
        return w3 @ np.tanh(w2 @ np.tanh(w1 @ x + b1) + b2) + b3, state

    actions = policy.actions
    if isinstance(actions, DiscreteActions):
        return network, lambda scores: actions.start + int(scores.argmax())
    middle, half = ((actions.high + sign * actions.low).numpy(force=True) / 2 for sign in (1, -1))
    return network, lambda action: (middle + half * action).reshape(actions.shape).tolist()  # the Recorder clips it


def evaluate(agent: GAIL, args: Args, render_mode: str | None = None) -> dict[str, float]:
    with make_env(args, render_mode) as env:
        return score(agent, env)


def score(agent: GAIL, env: common.Recorder) -> dict[str, float]:
    returns = []
    with common.own_random_state(0):
        for episode in range(agent.args.eval_episodes):
            for _ in play(agent, env, seed=1000 + episode):
                pass
            returns.append(env.episode_return)
    return {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))}


@torch.no_grad()
def play(agent: GAIL, env: common.Recorder, seed: int) -> Iterator[None]:
    """One episode of the most likely actions, pausing at each state."""
    env.reset(seed=seed)
    state = torch.zeros(agent.policy.net.state_size, device=agent.device)
    yield
    while not env.ended and not env.endless:
        action, state = agent.policy(torch.from_numpy(flat(env.obs)).to(agent.device), state)
        env.step(action.tolist())
        yield


# ---- Demonstrations ----


class Demonstrations:
    """`rows` holds episodes end to end, in the environment's units: obs, action, reward, terminal and end."""

    def __init__(self, args: Args, env: common.Recorder) -> None:
        require(not (args.demos and args.expert), "Pass --demos or --expert, not both.")
        self.args, self.env = args, env
        self.rows: Tensors = {}
        self.files: list[Path] = []
        self.expert: Expert | None = None

        if args.demos:
            self.rows, self.files = read_demos(args.demos, env)
            if args.num_demos:
                kept = self.rows["end"].cumsum(0) - self.rows["end"].long() < args.num_demos
                self.rows = {name: column[kept] for name, column in self.rows.items()}
        elif args.algo == "gail" or args.expert or cloning_epochs(args):
            scripted = f"folio_envs.experts:{SCRIPTED[args.env]}" if args.env in SCRIPTED else ""
            self.expert = Expert(args.expert or scripted, env)
            self.files = self.expert.files

    def missing(self) -> bool:
        played = self.rows["end"].sum() if self.rows else 0
        return self.expert is not None and bool(played < (self.args.num_demos or 20))

    def play_episode(self) -> None:
        assert self.expert is not None
        env, steps = self.env, []
        env.reset(seed=int(torch.randint(2**31, ())))
        while not env.ended and not env.endless:
            obs, action = flat(env.obs), self.expert.label()
            _, reward, terminated, _, _ = env.step(action.tolist())
            steps.append((obs, action.numpy(), reward, terminated, env.ended or env.endless))
        env.ended = True

        episode = dict(zip(COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))
        new = as_rows(episode, env)
        self.rows = {name: torch.cat([self.rows[name], new[name]]) for name in new} if self.rows else new

    def summary(self) -> dict[str, float]:
        episodes = int(self.rows["end"].sum())
        scores = {"demo_episodes": episodes, "demo_return_mean": float(self.rows["reward"].double().sum() / episodes)}
        known = math.isfinite(scores["demo_return_mean"])
        earned = f"mean return {scores['demo_return_mean']:.1f}" if known else "no rewards"
        sizes = f"{episodes:,} episodes ({self.rows['terminal'].sum():,} terminated), {len(self.rows['end']):,} rows"
        common.say(f"Demonstrations: {sizes}, {earned}")

        space, actions = self.env.action_space, self.rows["action"].numpy()
        if isinstance(space, Box) and (beyond := np.mean((actions < space.low) | (actions > space.high))):
            common.say(f"{beyond:.1%} of their action values lie beyond the bounds, and are clipped.")
        return scores if known else {"demo_episodes": episodes}

    def for_training(self, policy: Policy, device: torch.device | str) -> Tensors:
        """Standardised, with clipped actions, and every k-th row of each episode from a random offset."""
        rows = {name: column.to(device) for name, column in self.rows.items()}
        first, k = rows["end"].roll(1), self.args.subsample
        offsets = np.random.default_rng(self.args.seed)
        kept = np.concatenate([np.arange(size) % k == offsets.integers(min(k, size)) for size in lengths(first)])

        obs, action = policy.moments.standardise(rows["obs"]), policy.actions.from_env(rows["action"])
        return {"obs": obs[kept], "action": action[kept], "first": first[kept]}

    def state_dict(self) -> Tensors:
        return self.rows if self.expert else {}  # a file is read again

    def load_state_dict(self, saved: Tensors) -> None:
        self.rows = saved or self.rows


COLUMNS = ("obs", "action", "reward", "terminal", "end")
Arrays = dict[str, np.ndarray]


def as_rows(arrays: Arrays, env: gym.Env) -> Tensors:
    shapes = {"obs": (-1,), "action": env.action_space.shape or ()}
    dtypes = {"terminal": bool, "end": bool}
    return {
        name: torch.from_numpy(np.array(array, dtypes.get(name, np.float32)).reshape(len(array), *shapes.get(name, ())))
        for name, array in arrays.items()
    }


def read_demos(name: str, env: gym.Env) -> tuple[Tensors, list[Path]]:
    """Checked rows, and the files that they came from. Nothing is unpickled."""
    path = Path(name).expanduser()
    if path.is_dir() or (not path.exists() and re.fullmatch(r"[\w/-]+-v\d+", name)):
        file, files = open_minari(name, path)
        return as_rows(read_d4rl(Source(name, file, env)), env), files

    require(path.is_file(), f"--demos {name} is missing.")
    remedy = "Pickles are never opened. Save the arrays with numpy.savez; docs/gail.md shows how."
    require(h5py.is_hdf5(path) or zipfile.is_zipfile(path), f"{name} is damaged, or not HDF5 or .npz.\n{remedy}")
    try:
        with h5py.File(path) if h5py.is_hdf5(path) else np.load(path, allow_pickle=False) as file:
            read = read_imitation if "acts" in file else read_baselines if "episode_starts" in file else read_d4rl
            return as_rows(read(Source(name, file, env)), env), [path]
    except (OSError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise common.UserError(f"{name} is damaged or unreadable: {error}") from None


class Source:
    """A file's arrays, checked as they are taken from it."""

    def __init__(self, name: str, file: Mapping[str, Any], env: gym.Env) -> None:
        self.name, self.file, self.env = name, file, env
        self.limit = env.spec.max_episode_steps if env.spec else None

    def take(self, key: str, rows: int | None = None, shape: tuple[int, ...] = ()) -> np.ndarray:
        """A finite float array of `rows` rows of `shape`. Column-shaped and flattened ones are reshaped."""
        where = f"{self.name}: {key}"
        require(key in self.file, f"{where} is missing. The file holds: {', '.join(list(self.file)[:8])}.")
        try:
            array = np.array(self.file[key], dtype=np.float32 if shape else float, ndmin=1)
        except (ValueError, TypeError):
            raise common.UserError(f"{where} is not a plain array of numbers. Pickles are never opened.") from None

        wanted = (len(array) if rows is None else rows, *shape)
        require(len(array) or rows == 0, f"{where} is empty: it has shape {array.shape}.")
        fits = array.shape in (wanted, (wanted[0], math.prod(shape))) or array.shape + (1,) == wanted
        require(fits, f"{where} has shape {array.shape}, but the environment and the other arrays call for {wanted}.")
        bad = np.argwhere(~np.isfinite(array))
        require(not len(bad), f"{where} is not finite, first in row {bad[:1, 0]}.")
        return array.reshape(wanted)

    def optional(self, key: str, rows: int, default: float) -> np.ndarray:
        return self.take(key, rows) if key in self.file else np.full(rows, default)

    def observations(self, key: str, rows: int | None = None) -> np.ndarray:
        return self.take(key, rows, self.env.observation_space.shape or ())

    def actions(self, key: str, rows: int | None = None) -> np.ndarray:
        space = self.env.action_space
        actions = self.take(key, rows, space.shape or ())
        if isinstance(space, Discrete):
            strays = np.setdiff1d(actions, space.start + np.arange(space.n))
            require(not len(strays), f"{self.name}: {key} holds {strays[:3]}, which {space} does not.")
        return actions

    def fell_short(self, end: np.ndarray) -> np.ndarray:
        """Where a layout does not say why an episode ended, one that is shorter than the time limit terminated."""
        sizes = np.diff(end.nonzero()[0], prepend=-1)
        cut = np.sum(sizes == sizes.max()) > len(sizes) / 2  # they were recorded under a limit of their own
        return end & np.repeat(sizes < (self.limit if self.limit and not cut else sizes.max()), sizes)


def read_d4rl(source: Source) -> Arrays:
    """D4RL's keys, or d3rlpy's, whose `episode_terminals` marks every end."""
    other = next((key for key in ("dones", "done", "terminations", "terminated") if key in source.file), "")
    remedy = "Save terminations as terminals, and time limits as timeouts."
    require("terminals" in source.file or not other, f"{source.name} has {other} but no terminals. {remedy}")

    obs = source.observations("observations")
    rows = len(obs)
    action, terminal = source.actions("actions", rows), source.optional("terminals", rows, 0) != 0

    marks = next((key for key in ("timeouts", "episode_terminals") if key in source.file), "")
    end = terminal | (source.optional(marks, rows, 0) != 0) if marks else terminal.copy()
    end[-1] = True
    if not marks and source.limit:
        for before, last in pairwise([-1, *end.nonzero()[0]]):
            end[before + source.limit : last : source.limit] = True
    return {
        "obs": obs,
        "action": action,
        "reward": source.optional("rewards", rows, np.nan),
        "terminal": terminal,
        "end": end,
    }


def read_baselines(source: Source) -> Arrays:
    """Stable-Baselines 2 marks each episode's first row."""
    obs = source.observations("obs")
    rows = len(obs)
    end = np.append(source.take("episode_starts", rows)[1:] != 0, True)
    action, reward = source.actions("actions", rows), source.optional("rewards", rows, np.nan)
    return {"obs": obs, "action": action, "reward": reward, "terminal": source.fell_short(end), "end": end}


def read_imitation(source: Source) -> Arrays:
    """The `imitation` library keeps one more observation per episode, and the `indices` at which to split actions."""
    action = source.actions("acts")
    rows, episodes = len(action), len(source.take("terminal"))
    stops = np.append(source.take("indices", episodes - 1), rows).astype(int)
    require((np.diff(stops, prepend=0) > 0).all(), f"{source.name}: indices must rise, and stay below {rows}.")

    obs = np.delete(source.observations("obs", rows + episodes), stops + np.arange(episodes), 0)
    end = np.isin(np.arange(rows), stops - 1)
    terminal = source.fell_short(end)
    terminal[stops - 1] &= source.take("terminal") != 0  # true at a time limit too, but false for a cut episode
    return {
        "obs": obs,
        "action": action,
        "reward": source.optional("rews", rows, np.nan),
        "terminal": terminal,
        "end": end,
    }


def open_minari(name: str, path: Path) -> tuple[Arrays, list[Path]]:
    """A Minari dataset under D4RL's keys."""
    try:
        import minari
    except ImportError:
        raise common.UserError(f'--demos {name} names a Minari dataset. Run: pip install "minari[hdf5,hf]"') from None

    folder = path if path.is_dir() else minari.storage.get_dataset_path(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    remedy = "Name a file, or such a dataset's folder." if path.is_dir() else f"Fetch it with: minari download {name}"
    require((folder / "metadata.json").is_file(), f"{folder} holds no Minari dataset.\n{remedy}")
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        for key in ("observation_space", "action_space"):
            metadata[key]  # without it, Minari would import and run the entry point that the file names
        episodes = [episode for episode in minari.MinariDataset(folder) if len(episode)]
    except Exception as error:
        raise common.UserError(f"Minari cannot read {folder}: {error!r:.200}") from None

    require(episodes, f"{name} is empty.")
    plain = all(isinstance(x, np.ndarray) for x in (episodes[0].observations, episodes[0].actions))
    require(plain, f"{name} has Dict or Tuple observations or actions, which this script does not take.")
    lasts = [np.arange(len(episode)) == len(episode) - 1 for episode in episodes]
    columns = {
        "observations": [episode.observations[: len(episode)] for episode in episodes],
        "actions": [episode.actions for episode in episodes],
        "rewards": [episode.rewards for episode in episodes],
        "terminals": [np.ravel(episode.terminations) * last for episode, last in zip(episodes, lasts, strict=True)],
        "timeouts": lasts,
    }
    return {key: np.concatenate(parts) for key, parts in columns.items()}, sorted(folder.rglob("*"))


# ---- The expert ----


class Expert:
    """Labels the state that `env` is in now. `files` are the ones that it was read from."""

    def __init__(self, name: str, env: common.Recorder) -> None:
        self.env, self.name = env, f"--expert {name}" if name else 'info["expert_action"]'
        self.files: list[Path] = []
        self.memory: Tensors = {}
        if name.endswith(".pt2"):
            self.load_program(Path(name))
        elif name:
            self.import_function(name)
        else:
            self.ask = self.ask_info

        env.reset(seed=0)  # a trial, so that a wrong expert is refused before a run begins
        self.label()
        env.ended = True

    def label(self) -> Tensor:
        """A checked action, in the environment's units."""
        answer, space = self.ask(), self.env.action_space
        stop = f"Stopped at step {self.env.total_steps}: the label from {self.name}"
        try:
            label = np.array(answer.tolist() if isinstance(answer, Tensor) else answer, dtype=float)
        except (TypeError, ValueError):
            raise common.UserError(f"{stop} is a {type(answer).__name__}. Return the action alone.") from None

        fits = label.squeeze().shape == np.empty(space.shape or ()).squeeze().shape
        require(fits, f"{stop} has shape {label.shape}, but actions have shape {space.shape}.")
        require(np.isfinite(label).all(), f"{stop} is None or not finite. Check the expert.")
        if isinstance(space, Discrete):
            require(label.item().is_integer() and int(label.item()) in space, f"{stop} is {label}, not in {space}.")
            return torch.tensor(int(label.item()))
        return torch.from_numpy(label).reshape(space.shape or ())

    def ask_info(self) -> Any:
        remedy = "Pass --demos, --expert module:function or --expert FILE.pt2, or set it in every reset and step."
        require("expert_action" in self.env.info, f"There is no expert: {self.name} is missing.\n{remedy}")
        return self.env.info["expert_action"]

    def import_function(self, name: str) -> None:
        module_name, _, function_name = name.partition(":")
        well_formed = all(part.isidentifier() for part in [*module_name.split("."), function_name])
        require(well_formed, f"{self.name} must be module:function, with no path and no .py, or FILE.pt2.")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            require(not f"{module_name}.".startswith(f"{error.name}."), f"{self.name}: no module {module_name} here.")
            raise

        function: Any = getattr(module, function_name, None)
        require(callable(function), f"{self.name}: {module_name} has no function {function_name}.")
        self.ask = lambda: function(copy.deepcopy(self.env.obs))
        self.files = [Path(file)] if (file := getattr(module, "__file__", None)) else []

    def load_program(self, path: Path) -> None:
        self.program, self.facts = common.load_policy(path, self.env.observation_space)
        self.ask, self.files = self.ask_program, [path, path.with_suffix(".json")]

    def ask_program(self) -> Tensor:
        """A policy with memory is told the action that was really taken, which may be the learner's."""
        env, facts, memory = self.env, self.facts, self.memory
        if env.episode_length == 0:
            memory["state"] = torch.zeros(facts["state_size"])
        elif "last_action" in facts:
            memory["state"][slice(*facts["last_action"])] = torch.tensor(env.actions[-1]).flatten()
            if "last_reward" in facts:
                memory["state"][facts["last_reward"]] = env.reward

        if env.episode_length % facts["action_repeat"] == 0:
            obs = torch.from_numpy(np.array(env.obs, dtype=np.float32))
            memory["action"], memory["state"] = self.program(obs, memory["state"])
        return memory["action"]

    def state_dict(self) -> Tensors:
        return self.memory

    def load_state_dict(self, saved: Tensors) -> None:
        self.memory = saved


# ---- Observations and actions: between the environment's units and the networks' ----


class Moments(nn.Module):
    """The mean and standard deviation of several groups of rows, each group counting equally."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.ones(shape))

    def track(self, rows: Tensor) -> None:
        var, mean = torch.var_mean(rows.cpu().double(), 0, correction=0)  # MPS has no doubles
        old_mean, old_std = self.mean.cpu().double(), self.std.cpu().double()
        share = 1 / int(self.count.add_(1))
        var = share * var + (1 - share) * (old_std.square() + share * (mean - old_mean).square())
        mean = old_mean + share * (mean - old_mean)
        self.mean.copy_(mean.float())
        self.std.copy_(var.sqrt().maximum(1e-6 * mean.abs()).clamp(min=1e-12).float())  # never magnify rounding errors

    def standardise(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)


def flat(obs: Any) -> np.ndarray:
    """A copy of an observation, as a vector."""
    return np.array(obs, dtype=np.float32).ravel()


def random_observations(agent: GAIL, env: common.Recorder) -> Tensor:
    actions = agent.policy.actions
    draws = 2 * torch.rand(agent.args.random_steps, actions.size, device=agent.device) - 1
    seen, env.ended = [], True
    for action in actions.to_env(draws).tolist():
        if env.ended:
            env.reset(seed=int(torch.randint(2**31, ())))
        seen.append(flat(env.obs))
        env.step(action)
    env.ended = True
    return torch.from_numpy(np.stack(seen))


def observation_size(space: gym.Space) -> int:
    remedy = "gymnasium.wrappers.FlattenObservation makes a flat Box. dreamer.py takes images and Dicts."
    is_flat = isinstance(space, Box) and len(space.shape) < (2 if space.dtype == np.uint8 else 3)
    require(is_flat, f"Unsupported observations: a {type(space).__name__} of shape {space.shape}.\n{remedy}")
    return math.prod(space.shape or ())


class BoxActions(nn.Module):
    """The network sees each dimension scaled to [-1, 1]. Leading axes, such as the robots', pass through."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        require(np.abs([low, high]).max().item() < 1e30, "The action space is unbounded. Give its Box finite bounds.")
        self.low = nn.Buffer(torch.tensor(low).float().flatten(), persistent=False)
        self.high = nn.Buffer(torch.tensor(high).float().flatten(), persistent=False)
        self.shape, self.size = low.shape, low.size
        self.facts = {"action_low": self.low.tolist(), "action_high": self.high.tolist()}

    def to_env(self, action: Tensor) -> Tensor:
        share = (action.clamp(-1, 1) + 1) / 2
        return torch.lerp(self.low, self.high, share).reshape(action.shape[:-1] + self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        """Beyond a bound counts as at it."""
        action = action.to(self.low).reshape(*action.shape[: action.ndim - len(self.shape)], self.size)
        return (2 * (action - self.low) / (self.high - self.low).clamp(min=1e-30) - 1).clamp(-1, 1)


class DiscreteActions(nn.Module):
    """The network sees one-hot vectors."""

    def __init__(self, space: Discrete) -> None:
        super().__init__()
        self.start, self.size = int(space.start), int(space.n)
        self.facts = {"action_start": self.start, "action_count": self.size}

    def to_env(self, action: Tensor) -> Tensor:
        return self.start + action.argmax(-1)

    def from_env(self, action: Tensor) -> Tensor:
        return F.one_hot(action.long() - self.start, self.size).float()


def make_actions(space: gym.Space) -> BoxActions | DiscreteActions:
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return BoxActions(space.low, space.high)
    if isinstance(space, Discrete):
        return DiscreteActions(space)
    raise common.UserError(f"Unsupported action space {space}. Wrap it as a Box of floats or a Discrete.")


# ---- The environment, and the command line ----


def make_env(args: Args, render_mode: str | None = None) -> common.Recorder:
    if render_mode == "human":
        with make_env(args) as plain:
            has_window = "human" in plain.metadata.get("render_modes", ())
        if not has_window:
            return common.Recorder(gym.wrappers.HumanRendering(make_env(args, "rgb_array").env))

    kwargs = json.loads(args.env_kwargs) | ({"render_mode": render_mode} if render_mode else {})
    with common.opening_env(args.env, kwargs):
        env = gym.make(args.env, **kwargs)
        common.require_rendering(env, args.env, render_mode)
    return common.Recorder(env)


def film(agent: GAIL, args: Args, folder: Path) -> None:
    last_evaluation_seed = 1000 + args.eval_episodes - 1
    with make_env(args, "rgb_array") as env, common.own_random_state(0):
        frames = (env.render() for _ in play(agent, env, last_evaluation_seed))
        common.write_video(frames, env.metadata.get("render_fps") or 30, folder)


def export(agent: GAIL, space: gym.Space, folder: Path, step: int) -> None:
    facts = {"state_size": agent.policy.net.state_size, "step": step, "action_repeat": 1, **agent.policy.actions.facts}
    common.export_policy(agent.policy, torch.zeros(space.shape or ()), facts, folder)


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    for mode in args.render_modes():
        make_env(args, mode).close()  # if it cannot render, say so now

    with common.Run(args, budget=args.total_timesteps) as run:
        with make_env(args) as env:
            agent = GAIL(env, args, run.device)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            run.finish(evaluate(agent, args, "human" if args.render else None) | agent.progress.scores)
        if args.video:
            film(agent, args, run.dir)
        if args.export:
            export(agent, env.observation_space, run.dir, run.step)
        return run.report()


if __name__ == "__main__":
    train(common.parse_args(Args))
