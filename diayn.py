"""DIAYN: unsupervised skill discovery, by maximising the mutual information between a skill and its states.

    python diayn.py                                          # four skills of a point in a square, in 1-2 minutes
    python diayn.py --env HalfCheetah-v5                     # gaits, forwards and backwards

Paper: Eysenbach et al., Diversity is All You Need: Learning Skills without a Reward Function, ICLR 2019,
https://arxiv.org/abs/1802.06070. The learner is soft actor-critic, as in sac_rnn.py but without memory.
Departures from it (docs/diayn.md has the reasons):
- The policy is one squashed Gaussian, with twin critics and no value network.
- For Gymnasium's MuJoCo bodies, the discriminator sees only the velocity along the ground.
- Observations are standardised. Few skills, and small networks.

The file reads: networks, losses, update, replay buffer, loop. Evaluation, discrete actions and normalisation follow.
Shapes: N transitions, K skills, M actions in an expectation; O observation, Z what actor and critic read, A action.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    """DIAYN. Rerun a command to resume its run."""

    env: str = "folio_envs:Point-v0"  # Gymnasium id; my_module:MyEnv-v0 loads your own
    total_timesteps: FromTask[Count] = 20_000  # training budget, in environment steps
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    eval_every: FromTask[Whole] = 5000  # steps between evaluations during training; 0 is none
    keep_every: Whole = 10_000  # steps between numbered copies of the weights; 0 keeps none

    # Skills
    skills: Size = 4  # K, the number of skills
    skill_entries: FromTask[tuple[int, ...]] = ()  # φ, the observation's entries for the discriminator; none means all
    skill: int | None = None  # the one for --evaluate, --video and --export; None is each in turn, or for export 0
    alpha: Positive = 0.1  # α, the entropy temperature: it weighs varied actions against distinguishable skills

    # Learning
    prefill: Whole = 1000  # steps of random actions before learning; by default at most 3/5 of the budget
    buffer_size: Count = 100_000  # replay buffer capacity, in transitions
    batch_size: FromTask[Count] = 128  # N, transitions per update
    update_every: FromTask[Positive] = 2.0  # environment steps per update
    gamma: Discount = 0.98  # γ, the discount factor
    tau: Fraction = 0.02  # τ, the Polyak averaging rate of the target critic
    actor_lr: Positive = 1e-3  # learning rate of the actor
    critic_lr: Positive = 1e-3  # learning rate of the critics
    classifier_lr: Positive = 1e-3  # learning rate of the discriminator
    max_grad_norm: Positive = 10.0  # each network's gradient is clipped to this norm
    units: FromTask[Size] = 64  # width of every network's two hidden layers

    UNSTORED = ("skill",)

    def fitted_defaults(self) -> dict[str, Any]:
        own = {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)}
        return own | common.as_trained(self.init, "units")


def task_defaults(env: common.Recorder, args: Args) -> dict[str, Any]:
    """A skill lasts an episode, so the budget is in episodes. Larger spaces get a larger agent, updated less often."""
    budget = min(max(200 * (env.time_limit or 1000), 20_000), 200_000)
    defaults: dict[str, Any] = {"total_timesteps": budget, "eval_every": budget // 4}
    if common.count_numbers(env.observation_space) + common.count_numbers(env.action_space) > 8:
        defaults |= {"units": 128, "batch_size": 256, "update_every": 4.0}
    if entries := travel_entries(env):  # given its joints too, each skill would only hold a pose
        defaults["skill_entries"] = entries
    return defaults


def travel_entries(env: gym.Env) -> tuple[int, ...]:
    """The velocities of the coordinates that a MuJoCo body's observation leaves out, which Gymnasium declares."""
    parts = getattr(env.unwrapped, "observation_structure", {})
    if "skipped_qpos" not in parts or env.observation_space.shape != env.unwrapped.observation_space.shape:
        return ()
    return tuple(range(parts["qpos"], parts["qpos"] + parts["skipped_qpos"]))


# ---- The networks ----


def mlp(inputs: int, units: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, units),
        nn.ReLU(),
        nn.Linear(units, units),
        nn.ReLU(),
        nn.Linear(units, outputs),
    )


class Gaussian(nn.Module):
    """A squashed Gaussian policy: a = tanh u, with u ~ N(μ, σ²), and μ and σ from an MLP."""

    def __init__(self, inputs: int, action_size: int, units: int) -> None:
        super().__init__()
        self.net = mlp(inputs, units, 2 * action_size)

    def mode(self, features: Tensor) -> Tensor:
        mean, _ = self.net(features).chunk(2, -1)
        return mean.tanh()

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """An action and its log π, with the reparameterisation trick. (..., Z) -> (..., A), (...)"""
        mean, log_std = self.net(features).chunk(2, -1)
        log_std = log_std.clamp(-5, 2)
        noise = torch.randn(*mean.shape, device=mean.device)
        u = mean + log_std.exp() * noise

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


class Classifier(nn.Module):
    """The discriminator q(z | φ(s)). It is given neither the skill nor the action."""

    def __init__(self, entries: Tensor, args: Args) -> None:
        super().__init__()
        self.entries = nn.Buffer(entries, persistent=False)
        self.net = mlp(len(entries), args.units, args.skills)

    def forward(self, obs: Tensor) -> Tensor:
        """Logits, from a standardised observation. (..., O) -> (..., K)"""
        return self.net(obs[..., self.entries])


class Inputs(nn.Module):
    """Observations as the networks read them, free of the environment's units."""

    def __init__(self, obs_size: int, skills: int) -> None:
        super().__init__()
        self.moments = Moments((obs_size,))
        self.obs_size = obs_size
        self.skills = skills
        self.size = obs_size + skills

    def standardise(self, obs: Tensor) -> Tensor:
        return self.moments.standardise(obs).clamp(-10, 10)

    def forward(self, obs: Tensor, skill: Tensor) -> Tensor:
        """What the actor and the critics read: [s, one-hot z]. (..., O), (...) -> (..., Z)"""
        return torch.cat([self.standardise(obs), F.one_hot(skill, self.skills).float()], -1)


# ---- The intrinsic reward, and the losses ----


def skill_reward(logits: Tensor, skill: Tensor) -> Tensor:
    """r = log q(z | φ(s')) - log p(z), with p uniform. Its mean is a lower bound on the mutual information I(S; Z)."""
    return math.log(logits.shape[-1]) - F.cross_entropy(logits, skill, reduction="none")


def expectation(values: Tensor, probs: Tensor | None) -> Tensor:
    """E_π over the first axis: the mean of sampled actions' values, or exactly Σ_a π(a) v(a) over discrete ones."""
    if probs is None:
        return values.mean(0)
    return (probs * values).sum(0)


def soft_target(
    reward: Tensor, terminal: Tensor, next_q: Tensor, next_bonus: Tensor, gamma: float, probs: Tensor | None = None
) -> Tensor:
    """TD target Y = r + γ (1 - terminal) E[min_i Q̄_i(s', z, a') - α log π(a')]. A time limit is not terminal.

    next_q is (2, M, N), and next_bonus, -α log π(a'), is (M, N).
    """
    next_value = expectation(next_q.amin(0) + next_bonus, probs)
    return reward + gamma * ~terminal * next_value


def critic_loss(errors: Tensor) -> Tensor:
    """Σ_i mean ½ δ_i². (2, N)"""
    return 0.5 * errors.square().sum(0).mean()


def actor_loss(q: Tensor, log_prob: Tensor, alpha: float, probs: Tensor | None = None) -> Tensor:
    """mean α log π(ã) - min_i Q_i(s, z, ã). (2, M, N), (M, N)"""
    return expectation(alpha * log_prob - q.amin(0), probs).mean()


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: θ̄ ← (1 - τ) θ̄ + τ θ"""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)


# ---- One update ----


class DIAYN(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = device
        require(args.skills >= 2, "--skills must be at least 2.")
        if args.skill is not None:
            require(0 <= args.skill < args.skills, f"--skill must lie between 0 and {args.skills - 1}.")

        self.actions = common.make_actions(action_space)
        self.discrete = isinstance(self.actions, common.DiscreteActions)
        actor_class = Categorical if self.discrete else Gaussian
        critic_class = DiscreteTwinQ if self.discrete else TwinQ

        entries = chosen_entries(observation_space, args.skill_entries, "--skill-entries")
        self.classifier = Classifier(entries, args)
        self.inputs = Inputs(common.vector_size(observation_space), args.skills)
        self.actor: Any = actor_class(self.inputs.size, self.actions.size, args.units)
        self.critic: Any = critic_class(self.inputs.size, self.actions.size, args.units)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.to(device)

        self.optimizers = {
            "actor": torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True),
            "critic": torch.optim.Adam(self.critic.parameters(), args.critic_lr, fused=True),
            "classifier": torch.optim.Adam(self.classifier.parameters(), args.classifier_lr, fused=True),
        }
        # twin_q(critic, z, a) is critic(z, a), compiled under --compile.
        self.twin_q: Any = torch.compile(critic_class.forward, disable=not args.compile)
        self.update = common.cuda_graph(self.update, args, device, self.optimizers.values())  # type: ignore

    def update(self, batch: Tensors) -> Tensors:
        args = self.args
        skill = batch["skill"]
        now = self.inputs(batch["obs"], skill)
        after = self.inputs(batch["next_obs"], skill)

        # Discriminator and policy cooperate. The replay buffer stores no reward: the current discriminator gives it.
        logits = self.classifier(self.inputs.standardise(batch["next_obs"]))
        reward = skill_reward(logits.detach(), skill)
        metrics = self.descend("classifier", F.cross_entropy(logits, skill))

        with torch.no_grad():
            next_action, next_log_prob, probs = self.candidates(after)
            next_q = self.twin_q(self.target, after, next_action)
            target = soft_target(reward, batch["terminal"], next_q, -args.alpha * next_log_prob, args.gamma, probs)

        q = self.twin_q(self.critic, now, batch["action"])
        metrics |= self.descend("critic", critic_loss(q - target))
        follow(self.target, self.critic, args.tau)

        action, log_prob, probs = self.candidates(now)
        candidate_q = self.twin_q(self.critic, now, action)
        metrics |= self.descend("actor", actor_loss(candidate_q, log_prob, args.alpha, probs))

        return metrics | {
            "losses/q_mean": q.detach().mean(),
            "losses/entropy": -expectation(log_prob, probs).detach().mean(),
            "charts/skill_reward": reward.mean(),
            "charts/skill_accuracy": (logits.argmax(-1) == skill).float().mean(),
        }

    def candidates(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The actions for an expectation and their log π: one sample, or every discrete action with its π."""
        if self.discrete:
            action, log_prob = self.actor.every_action(features)
            return action, log_prob, log_prob.exp()
        action, log_prob = self.actor.sample(features)
        return action[None], log_prob[None], None

    def descend(self, name: str, loss: Tensor) -> Tensors:
        """One gradient step on one network. The gradient may pass through the others, but is not kept there."""
        optimizer = self.optimizers[name]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.zero_grad()
        loss.backward(inputs=parameters)
        norm = nn.utils.clip_grad_norm_(parameters, self.args.max_grad_norm)
        optimizer.step()
        return {f"losses/{name}": loss.detach(), f"losses/{name}_grad_norm": norm}


# ---- The replay buffer ----


class Replay:
    """A circular replay buffer, sampled uniformly. A row is a whole transition, so none spans two episodes."""

    def __init__(self, capacity: int, example: Tensors) -> None:
        row_bytes = sum(value.nbytes for value in example.values())
        common.require_memory(capacity * row_bytes, f"A replay of {capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: torch.empty(capacity, *x.shape, dtype=x.dtype) for name, x in example.items()}
        self.capacity = capacity
        self.count = 0

    def add(self, row: Tensors) -> None:
        for name, column in self.columns.items():
            column[self.count % self.capacity] = row[name]
        self.count += 1

    def sample(self, rows: int, device: torch.device | str = "cpu") -> Tensors:
        index = torch.randint(min(self.count, self.capacity), (rows,))
        return {name: column[index].to(device) for name, column in self.columns.items()}


def make_replay(agent: DIAYN, args: Args) -> Replay:
    example = {
        "obs": torch.zeros(agent.inputs.obs_size),
        "skill": torch.tensor(0),
        "action": torch.zeros(agent.actions.size),
        "next_obs": torch.zeros(agent.inputs.obs_size),
        "terminal": torch.tensor(False),
    }
    return Replay(args.buffer_size, example)


# ---- The loop ----


def learn(agent: DIAYN, env: common.Recorder, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    replay = make_replay(agent, args)
    memory = common.Memory(skill=torch.zeros(len(envs), dtype=torch.long))
    run.initialise(agent, args.init, statistics=Moments)
    run.start(envs, agent, replay, player=memory, **agent.optimizers)
    skills = memory["skill"]  # of each environment's episode

    while run.step < args.total_timesteps:
        if envs.reset():  # an episode keeps one skill, z ~ p(z)
            new_episodes = int(envs.first.sum())
            skills[envs.first] = torch.randint(args.skills, (new_episodes,))

        obs = envs.vectors()
        actions = decide(agent, obs, skills, "random" if run.step < args.prefill else "sample")
        envs.step(agent.actions.to_env(actions))
        actions = envs.executed(actions, agent.actions.from_env)

        rows = {"obs": obs, "skill": skills, "action": actions, "next_obs": envs.vectors(), "terminal": envs.terminated}
        for row in common.each_row(rows):
            replay.add(row)
            agent.inputs.moments.track(row["next_obs"])
        for each, skill in zip(envs, skills.tolist(), strict=True):  # the environment's reward is only logged
            each.scores[f"skill_{skill}_return"] = each.episode_return

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        for _ in range(updates_due(previous, run.step, args)):
            metrics = agent.update(replay.sample(args.batch_size, agent.device))
            common.require_finite(metrics, run.step)
            if run.due("losses", args.log_every):
                run.log(metrics)
        if run.evaluation_due():
            run.log_evaluation(validate(agent, args, envs), also=SKILL_SCORES)
        run.checkpoint()

    if not run.result and not agent.optimizers["critic"].state:
        common.say("This run made no update, so its weights are the initial ones. Raise --total-timesteps.")


def updates_due(previous: int, step: int, args: Args) -> int:
    """How many updates follow the environment steps after `previous`, up to `step`. The prefill earns none."""
    previous = max(previous, args.prefill)
    return max(0, math.floor(step / args.update_every) - math.floor(previous / args.update_every))


@torch.no_grad()
def decide(agent: DIAYN, obs: Tensor, skills: Tensor, how: Literal["random", "sample", "mode"]) -> Tensor:
    """An action for each environment. (environments, O), (environments,) -> (environments, A)"""
    if how == "random":
        actions = 2 * torch.rand(len(obs), agent.actions.size, device=agent.device) - 1
        return one_hot_max(actions) if agent.discrete else actions

    features = agent.inputs(obs.to(agent.device), skills.to(agent.device))
    if how == "mode":
        return agent.actor.mode(features)
    actions, _ = agent.actor.sample(features)
    return actions


# ---- Evaluation: can the discriminator tell the skills apart? ----

SKILL_SCORES = ("skill_accuracy", "skill_reward")


@torch.no_grad()
def judge(agent: DIAYN, obs: Tensor, skill: int) -> dict[str, float]:
    """The discriminator's scores on observations that one skill led to. (steps, O)"""
    logits = agent.classifier(agent.inputs.standardise(obs.to(agent.device))).cpu()
    accuracy = (logits.argmax(-1) == skill).float()
    reward = skill_reward(logits, torch.full((len(obs),), skill))
    return {"skill_accuracy": accuracy.mean().item(), "skill_reward": reward.mean().item()}


def make_player(agent: DIAYN, skills: Sequence[int], sampled: bool) -> common.Player:
    """The skills take turns. They start alike, so they are judged on each episode's last third."""
    paths: dict[common.Recorder, list[Tensor]] = {}  # the observation after each action of an episode

    def skill_of(env: common.Recorder) -> int:
        assert env.episode_seed is not None  # an evaluation's episodes have consecutive seeds
        return skills[(env.episode_seed - common.FIRST_SEED) % len(skills)]

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        chosen = torch.tensor([skill_of(env) for env in envs])
        actions = decide(agent, envs.vectors(), chosen, "sample" if sampled else "mode")
        return agent.actions.to_env(actions), state

    def watch(env: common.Recorder) -> None:
        if env.first:
            paths[env] = []
            return
        paths[env].append(flat(env.obs))
        if not env.playing:
            skill = skill_of(env)
            third = math.ceil(len(paths[env]) / 3)
            env.scores |= judge(agent, torch.stack(paths[env][-third:]), skill)
            env.scores[f"skill_{skill}_return"] = env.episode_return

    return common.Player(act, torch.zeros(0), alone=sampled, watch=watch)


def chosen_skills(args: Args) -> list[int]:
    return list(range(args.skills)) if args.skill is None else [args.skill]


def with_an_episode_each(skills: Sequence[int], args: Args) -> Args:
    return replace(args, eval_episodes=max(args.eval_episodes, len(skills)))


def validate(agent: DIAYN, args: Args, training: common.Envs) -> dict[str, float]:
    """An evaluation during training."""
    skills = range(args.skills)
    player = make_player(agent, skills, args.eval_sampled)
    return common.validate(player, with_an_episode_each(skills, args), training)


def evaluate(agent: DIAYN, args: Args) -> dict[str, float]:
    """The final evaluation. A run's own result covers every skill, and --evaluate those chosen."""
    skills = chosen_skills(args) if args.evaluate else range(args.skills)
    player = make_player(agent, skills, args.eval_sampled)
    return common.evaluate(player, with_an_episode_each(skills, args))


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
    """What --export writes: one skill."""

    def __init__(self, agent: DIAYN, skill: int) -> None:
        super().__init__()
        self.inputs = agent.inputs
        self.actor = agent.actor
        self.actions = agent.actions
        self.skill = nn.Buffer(torch.tensor(skill))
        self.sampled = agent.args.eval_sampled

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features = self.inputs(flat(obs), self.skill)
        if self.sampled:
            action, _ = self.actor.sample(features)
        else:
            action = self.actor.mode(features)
        return self.actions.to_env(action), state


# ---- The command line ----


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps, keep_best=False) as run:  # the reward is no measure of skills
        with common.make_env(args) as env:
            run.choose(task_defaults(env, args))
            agent = run.build(DIAYN, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            run.finish(evaluate(agent, args), also=SKILL_SCORES)
        skills = chosen_skills(args)  # the video shows them all, and the export is the first
        players = [make_player(agent, [skill], args.eval_sampled) for skill in skills]
        facts = {"skill": skills[0], **agent.actions.facts}
        return common.conclude(run, env, players, Policy(agent, skills[0]), facts, plot="eval/skill_accuracy")


if __name__ == "__main__":
    train(common.parse_args(Args))
