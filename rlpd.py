"""RLPD: soft actor-critic (SAC) that takes half of each batch from a recording. With no recording it is plain SAC.

    python rlpd.py                                           # a maze with one reward, from 20 demonstrations
    python rlpd.py --no-env-dataset                          # the same without them, which fails
    python rlpd.py --env my_module:MyEnv-v0 --dataset my_demos.hdf5
    python rlpd.py --env Hopper-v5

Paper: Ball, Smith, Kostrikov and Levine, Efficient Online Reinforcement Learning with Offline Data, ICML 2023,
https://arxiv.org/abs/2302.02948. Steps at which a person overrules the agent join the recording, as in HIL-SERL.
Departures from the paper (docs/rlpd.md has the reasons):
- Two critics and one gradient step per environment step, at higher learning rates. `--preset paper` has the authors'.
- Observations are standardised, and rewards scaled. The TD target has no entropy term.
- The actor also clones the corrections, with a weight that fades as they become rare.

The file reads: networks, losses, update, replay buffer, loop. Observations, images and normalisation follow.
Shapes: G minibatches of B transitions, E critics, of which M give a target; Z features, A action.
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
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, FromTask, Layers, NonNegative, Positive, Size, Whole, require
from folio_envs import data

Tensors = dict[str, Tensor]


@dataclass
class Args(data.DataArgs, common.RunArgs):
    """RLPD, or with no recording SAC. Rerun a command to resume its run."""

    env: str = ""  # Gymnasium id; by default the dataset's own, or with no dataset folio_envs:Zigzag-v0
    total_timesteps: FromTask[Count] = 10_000  # training budget, in environment steps
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    preset: Literal["paper"] | None = None  # the authors' hyperparameters for locomotion; other flags override them
    eval_every: FromTask[Whole] = 5000  # steps between evaluations during training, which choose best.pt; 0 is none

    # Batches
    env_dataset: bool = False  # take the recording from the environment's get_dataset(); on for the default task
    offline_ratio: Fraction = 0.5  # the share of each minibatch that is drawn from the recording and corrections
    prefill: Whole = 1000  # steps of random actions before learning; by default at most 3/5 of the budget
    buffer_size: Count = 1_000_000  # replay buffer capacity, in transitions
    batch_size: Count = 128  # B, transitions per minibatch
    update_every: Positive = 1.0  # environment steps per update
    utd_ratio: Count = 1  # G, the update-to-data ratio: the critics' gradient steps per update; the actor takes one

    # The critics
    num_q: Size = 2  # E, critics in the ensemble
    num_min_q: FromTask[Count] = 2  # M: a TD target takes the least of so many critics, chosen at random
    backup_entropy: bool = False  # add the entropy bonus to the TD target, as SAC does
    gamma: FromTask[Discount] = 0.99  # γ, the discount factor
    tau: Fraction = 0.01  # τ, the Polyak averaging rate of the target critics
    critic_lr: Positive = 1e-3  # learning rate of the critics, and of the image encoders

    # The actor
    alpha: Positive = 0.1  # α, the initial entropy temperature
    target_entropy: float = -0.5  # the entropy that α is tuned to keep, in nats per dimension of the action
    correction_weight: NonNegative = 5.0  # λ, the weight of cloning the corrections; 0 leaves them to the critics
    actor_lr: Positive = 1e-3  # learning rate of the actor
    alpha_lr: Positive = 3e-3  # learning rate of log α

    # The networks
    units: FromTask[Size] = 256  # width of every hidden layer
    layers: Layers = 2  # hidden layers of the actor and of each critic
    normalize: bool = True  # standardise vector observations, and scale rewards to a root mean square of 1
    image_size: Size = 48  # longer image sides are shrunk to this
    cnn_depth: Size = 16  # channels of the first convolution; each later one doubles them
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it

    def fitted_defaults(self) -> dict[str, Any]:
        own = {
            "env_dataset": not (self.env or self.dataset),
            "prefill": min(self.prefill, self.total_timesteps * 3 // 5),
        }
        return own | common.as_trained(self.init, "units", "layers", "num_q", "normalize")


PAPER: dict[str, Any] = {
    "total_timesteps": 250_000, "prefill": 5000, "batch_size": 256, "utd_ratio": 20, "num_q": 10, "num_min_q": 2,
    "backup_entropy": True, "gamma": 0.99, "tau": 0.005, "alpha": 1.0, "critic_lr": 3e-4, "actor_lr": 3e-4,
    "alpha_lr": 3e-4, "units": 256, "normalize": False, "correction_weight": 0.0, "precision": "float32",
}  # fmt: skip


def task_defaults(env: common.Recorder, recording: data.Episodes | None, args: Args) -> dict[str, Any]:
    steps = min(env.time_limit or 1000, 5000)  # in an episode
    small = common.count_numbers(env.observation_space) + common.count_numbers(env.action_space) <= 6
    sparse = recording is not None and (recording.reward == recording.reward.min()).mean() > 0.9
    return {
        "total_timesteps": max(10_000, (100 if small else 200) * steps),
        "eval_every": max(5000, 50 * steps),
        "num_min_q": 1 if sparse else min(2, args.num_q),  # pessimism would wear away a distant reward
        "gamma": round(min(max(1 - 2 / steps, 0.95), 0.99), 3),
        "units": 64 if small else 256,
    }


# ---- The networks ----


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Actor(nn.Module):
    """A squashed Gaussian policy: a = tanh u, with u ~ N(μ, σ²), and μ and σ from an MLP."""

    def __init__(self, inputs: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for before, after in pairwise([inputs] + [args.units] * args.layers):
            self.hidden.extend([linear(before, after), nn.ReLU()])
        self.mean = linear(args.units, action_size)
        self.log_std = linear(args.units, action_size)

    def forward(self, features: Tensor, bf16: bool = False) -> tuple[Tensor, Tensor]:
        """μ and log σ. (B, Z) -> (B, A), (B, A)"""
        with torch.autocast(features.device.type, torch.bfloat16, enabled=bf16):
            x = self.hidden(features)
        x = x.float()
        return self.mean(x), self.log_std(x).clamp(-20, 2)


def sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """An action and its log π, with the reparameterisation trick. (B, A), (B, A) -> (B, A), (B,)"""
    noise = common.noise(torch.randn, mean)
    u = mean + log_std.exp() * noise

    log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u), without overflow
    return u.tanh(), (log_normal - log_slope).sum(-1)


class EnsembleLinear(nn.Module):
    """E separate layers, in one batched product. (E, B, inputs) -> (E, B, outputs)"""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (inputs + outputs))  # Xavier's, for each critic by itself
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class EnsembleNorm(nn.Module):
    """LayerNorm, with a gain and a bias for each critic. It bounds Q, even for actions unlike any in the data."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(count, 1, size))
        self.bias = nn.Parameter(torch.zeros(count, 1, size))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias.to(x), self.gain.to(x), F.layer_norm(x, x.shape[-1:], eps=1e-6))


class Critics(nn.Module):
    def __init__(self, inputs: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.count = args.num_q
        self.hidden = nn.Sequential()
        for before, after in pairwise([inputs + action_size] + [args.units] * args.layers):
            self.hidden.extend([EnsembleLinear(self.count, before, after), EnsembleNorm(self.count, after), nn.ReLU()])
        self.output = EnsembleLinear(self.count, args.units, 1)

    def forward(self, features: Tensor, action: Tensor, bf16: bool = False) -> Tensor:
        """Q_1 .. Q_E. The last layer keeps to float32: bf16 resolves a Q of -100 to 0.5. (B, Z), (B, A) -> (E, B)"""
        inputs = torch.cat([features, action], -1).expand(self.count, -1, -1)
        with torch.autocast(features.device.type, torch.bfloat16, enabled=bf16):
            x = self.hidden(inputs)
        return self.output(x.float())[..., 0]


# ---- The losses ----


def random_subset(q: Tensor, size: int) -> Tensor:
    """The values of M distinct critics, the same for every transition. (E, B) -> (M, B)"""
    return q[torch.rand(len(q), device=q.device).argsort()[:size]]


def td_target(reward: Tensor, terminal: Tensor, next_q: Tensor, next_bonus: Tensor | float, gamma: float) -> Tensor:
    """y = r + γ (1 - terminal) (min_i Q̄_i(s', a') + bonus), over the M rows of next_q. A time limit is not terminal."""
    return reward + gamma * ~terminal * (next_q.amin(0) + next_bonus)


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """mean (Q_i(s, a) - y)², over all E critics. (E, B), (B,)"""
    return (q - target).square().mean()


def actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """mean α log π(ã) - Q_i(s, ã), over all E critics and not their least. (E, B), (B,)"""
    return (alpha * log_prob - q.mean(0)).mean()


def correction_loss(mean: Tensor, action: Tensor, weight: Tensor) -> Tensor:
    """Σ w |tanh μ - a|², where only corrections have a weight. (B, A), (B, A), (B,)"""
    return (weight * (mean.tanh() - action).square().sum(-1)).sum()


def temperature_loss(alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """α (H - H̄): α falls while the entropy is above its target."""
    return alpha * (entropy - target_entropy)


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: θ̄ ← (1 - τ) θ̄ + τ θ"""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)


# ---- One update ----


class RLPD(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = device
        require(args.num_min_q <= args.num_q, f"--num-min-q must be at most --num-q, {args.num_q}.")
        require(args.target_entropy < math.log(2), "--target-entropy must be under 0.69, that of uniform actions.")

        self.actions = continuous_actions(action_space)
        self.encoder = Encoder(observation_space, args)
        self.reward_moments = Moments(())
        self.actor = Actor(self.encoder.size, self.actions.size, args)
        self.critics = Critics(self.encoder.size, self.actions.size, args)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.to(device)

        critic_parameters = [*self.critics.parameters(), *self.encoder.parameters()]
        self.optimizers = {
            "critic": torch.optim.Adam(critic_parameters, args.critic_lr, fused=True),
            "actor": torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True),
            "temperature": torch.optim.Adam([self.log_alpha], args.alpha_lr, fused=True),
        }
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size)
        # q(critics, z, a, bf16) is critics(z, a, bf16), compiled under --compile.
        self.q: Any = torch.compile(Critics.forward, disable=not args.compile)
        self.update = common.cuda_graph(self.update, args, device, self.optimizers.values())  # type: ignore

    def update(self, batch: Tensors) -> Tensors:
        """A gradient step of the critics on each minibatch, then one of the actor and α on the last. (G, B, ...)"""
        for minibatch in common.each_row(batch):
            features = self.encoder(minibatch, augment=True)
            metrics = self.update_critics(features, minibatch)
        return metrics | self.update_actor(features.detach(), minibatch)

    def update_critics(self, features: Tensor, batch: Tensors) -> Tensors:
        args = self.args
        bf16 = self.precision.bf16
        with torch.no_grad():
            next_features = self.encoder(batch, "next_", augment=True)
            next_action, next_log_prob = sample(*self.actor(next_features, bf16))
            next_q = random_subset(self.q(self.targets, next_features, next_action, bf16), args.num_min_q)
            next_bonus = -self.log_alpha.exp() * next_log_prob if args.backup_entropy else 0.0
            target = td_target(self.scaled(batch["reward"]), batch["terminal"], next_q, next_bonus, args.gamma)

        q = self.q(self.critics, features, batch["action"], bf16)
        metrics = self.descend("critic", critic_loss(q, target))
        follow(self.targets, self.critics, args.tau)
        return metrics | {"losses/q_mean": q.detach().mean()}

    def update_actor(self, features: Tensor, batch: Tensors) -> Tensors:
        bf16 = self.precision.bf16
        alpha = self.log_alpha.exp()
        mean, log_std = self.actor(features, bf16)
        action, log_prob = sample(mean, log_std)
        loss = actor_loss(self.q(self.critics, features, action, bf16), log_prob, alpha.detach())
        if "cloning_weight" in batch:  # once there are corrections
            loss = loss + self.args.correction_weight * correction_loss(mean, batch["action"], batch["cloning_weight"])
        metrics = self.descend("actor", loss)

        entropy = -log_prob.detach().mean()
        target_entropy = self.args.target_entropy * self.actions.size
        metrics |= self.descend("temperature", temperature_loss(alpha, entropy, target_entropy))
        return metrics | {"losses/entropy": entropy, "losses/alpha": alpha.detach()}

    def descend(self, name: str, loss: Tensor) -> Tensors:
        """One gradient step on one network. The gradient may pass through the others, but is not kept there."""
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        return {f"losses/{name}": loss.detach()}

    def scaled(self, reward: Tensor) -> Tensor:
        """To a root mean square of 1. A shift would change which endings are worth reaching."""
        if not self.args.normalize:
            return reward
        return reward / torch.hypot(self.reward_moments.mean, self.reward_moments.std())

    def track(self, rows: Tensors) -> None:
        self.encoder.track(rows)
        self.reward_moments.track(rows["reward"])

    @torch.no_grad()
    def act(self, seen: Tensors, explore: bool) -> Tensor:
        """Sampled actions, or tanh μ, for what `Encoder.prepare` gave. -> (B, A)"""
        mean, log_std = self.actor(self.encoder({name: x.to(self.device) for name, x in seen.items()}))
        return sample(mean, log_std)[0] if explore else mean.tanh()


# ---- The replay buffer, beside the recording ----


def transitions(seen: Tensors, action: Tensor, reward: Tensor, terminal: Tensor, seen_next: Tensors) -> Tensors:
    following = {f"next_{name}": x for name, x in seen_next.items()}
    return seen | following | {"action": action.cpu(), "reward": reward.float(), "terminal": terminal}


class Replay:
    """A circular buffer of the agent's own transitions, and the recording's, which are never overwritten."""

    def __init__(self, agent: RLPD, recording: data.Episodes | None, args: Args) -> None:
        self.args = args
        self.capacity = min(args.buffer_size, args.total_timesteps + args.num_envs - 1)
        self.count = 0

        seen = agent.encoder.blank()
        blank = transitions(seen, torch.zeros(1, agent.actions.size), torch.zeros(1), torch.tensor([False]), seen)
        size = self.capacity * sum(x.nbytes for x in blank.values())
        common.require_memory(size, f"A replay of {self.capacity:,} rows", "Lower --buffer-size.")
        self.columns = {name: x.new_empty(self.capacity, *x.shape[1:]) for name, x in blank.items()}
        self.columns["overruled"] = torch.zeros(self.capacity, dtype=torch.bool)
        self.corrections: Tensor | None = None  # the places of the overruled rows, found when next needed

        self.recorded = {name: x[:0] for name, x in blank.items()}
        self.pool = torch.arange(0)  # the recorded rows, each as often as --dataset-weights has it
        if recording is not None:
            self.recorded = recorded_transitions(agent, recording)
            known, _ = recording.outcomes()
            self.pool = known[data.weighted(recording.origins()[known.numpy()], args.dataset_weights)]

    def add(self, rows: Tensors, overruled: Tensor) -> None:
        for row in common.each_row(rows | {"overruled": overruled}):
            place = self.count % self.capacity
            if row["overruled"] != self.columns["overruled"][place]:
                self.corrections = None
            for name, column in self.columns.items():
                column[place] = row[name]
            self.count += 1

    def correction_rows(self) -> Tensor:
        if self.corrections is None:
            self.corrections = self.columns["overruled"].nonzero()[:, 0]
        return self.corrections

    def demonstrations(self, count: int) -> tuple[Tensor, Tensor]:
        """So many rows of the recording and the corrections together, or none if there are none. Each one's places."""
        corrections = self.correction_rows()
        total = len(self.pool) + len(corrections)
        drawn = torch.randint(total, (count,)) if total else torch.arange(0)
        is_recorded = drawn < len(self.pool)
        return self.pool[drawn[is_recorded]], corrections[drawn[~is_recorded] - len(self.pool)]

    def minibatch(self) -> Tensors:
        """Symmetric sampling: a fixed share comes from the demonstrations, however few they are."""
        size = self.args.batch_size
        held = min(self.count, self.capacity)
        recorded, corrected = self.demonstrations(round(self.args.offline_ratio * size))
        online = torch.randint(held, (size - len(recorded) - len(corrected),))
        own = torch.cat([corrected, online])
        rows = {name: torch.cat([x[recorded], self.columns[name][own]]) for name, x in self.recorded.items()}

        if share := len(self.correction_rows()) / held:  # the weights sum to it, so they fade with the corrections
            overruled = torch.cat([torch.zeros(len(recorded)), self.columns["overruled"][own]])
            rows["cloning_weight"] = share * overruled / overruled.sum().clamp(min=1)
        return rows

    def sample(self, device: torch.device | str = "cpu") -> Tensors:
        """An update's batch. (G, B, ...)"""
        minibatches = [self.minibatch() for _ in range(self.args.utd_ratio)]
        return {name: torch.stack([each[name] for each in minibatches]).to(device) for name in minibatches[0]}


def recorded_transitions(agent: RLPD, recording: data.Episodes) -> Tensors:
    """An episode's last row has no next observation. It is drawn only if it terminates, and so needs none."""
    obs, action = recording.tensors()
    reward, end = map(torch.from_numpy, (recording.reward, recording.end))
    _, terminal = recording.outcomes()
    seen = torch.vmap(agent.encoder.split)(obs)  # its images were shrunk as they were read
    following = torch.arange(len(end)) + ~end
    seen_next = {name: x[following] for name, x in seen.items()}
    return transitions(seen, agent.actions.from_flat(action), reward, terminal, seen_next)


# ---- The loop ----


def learn(agent: RLPD, env: common.Recorder, recording: data.Episodes | None, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args)
    replay = Replay(agent, recording, args)
    chosen = [agent.log_alpha] if args.alpha != Args.alpha else []  # then --alpha sets it, not --init
    run.initialise(agent, args.init, statistics=Moments, keep=chosen)
    agent.track(replay.recorded)
    run.notices.append(str(agent.precision))
    run.start(envs, agent, replay, recording.files if recording else (), **agent.optimizers)

    while run.step < args.total_timesteps:
        envs.reset()
        seen = observe(agent, envs)
        if run.step < args.prefill and not args.init:
            actions = 2 * torch.rand(len(envs), agent.actions.size, device=agent.device) - 1
        else:
            actions = agent.act(seen, explore=True)
        envs.step(agent.actions.to_env(actions))
        actions = envs.executed(actions, agent.actions.from_env)  # a person or a wrapper may have overruled some

        rows = transitions(seen, actions, envs.reward, envs.terminated, observe(agent, envs))
        replay.add(rows, envs.overruled)
        agent.track(rows)

        previous = run.step
        run.step = envs.total_steps
        run.log_episodes(envs)
        for _ in range(updates_due(previous, run.step, args)):
            metrics = agent.update(replay.sample(agent.device))
            common.require_finite(metrics, run.step)
            if run.due("losses", args.log_every):
                run.log(metrics)
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs, data.make_env))
        run.checkpoint()

    if not run.result and not agent.optimizers["critic"].state:
        common.say("This run made no update, so its weights are the initial ones. Raise --total-timesteps.")


def updates_due(previous: int, step: int, args: Args) -> int:
    """How many updates follow the environment steps after `previous`, up to `step`. The prefill earns none."""
    previous = max(previous, args.prefill)
    return max(0, math.floor(step / args.update_every) - math.floor(previous / args.update_every))


def observe(agent: RLPD, envs: common.Batch) -> Tensors:
    rows = [agent.encoder.prepare(common.as_tensors(env.obs, env.observation_space)) for env in envs]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def make_player(agent: RLPD) -> common.Player:
    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        return agent.actions.to_env(agent.act(observe(agent, envs), agent.args.eval_sampled)), state

    return common.Player(act, torch.zeros(0))


# ---- Observations: vectors, images, and Dicts of them ----

IMAGE_FEATURES = 64


class Encoder(nn.Module):
    """z = [the standardised vector, each image's features]. Only the critics' loss trains it."""

    def __init__(self, space: gym.Space, args: Args) -> None:
        super().__init__()
        entries = common.by_name(space)
        self.space = space
        self.image_size = args.image_size
        self.normalize = args.normalize
        self.images = sorted(name for name, entry in entries.items() if is_image(entry))
        vector_size = sum(common.vector_size(entry) for entry in entries.values() if not is_image(entry))

        self.moments = Moments((vector_size,))
        self.cnns: Any = nn.ModuleList(CNN(entries[name], args) for name in self.images)
        self.size = vector_size + IMAGE_FEATURES * len(self.images)

    def split(self, obs: Tensor | Tensors) -> Tensors:
        """One observation: each image under its name, and the rest as `vector`."""
        entries = common.by_name(obs)
        images = {name: entries.pop(name) for name in self.images}
        return images | {"vector": common.flat(entries) if entries else torch.zeros(0)}

    def prepare(self, obs: Tensor | Tensors) -> Tensors:
        """The same with its images shrunk, as the replay buffer stores it."""
        row = self.split(obs)
        return row | {name: shrink(row[name], self.image_size) for name in self.images}

    def blank(self) -> Tensors:
        """A batch of one."""
        row = self.prepare(common.as_tensors(common.blank_obs(self.space), self.space))
        return {name: x[None] for name, x in row.items()}

    def track(self, rows: Tensors) -> None:
        self.moments.track(rows["vector"])
        for name, cnn in zip(self.images, self.cnns, strict=True):
            cnn.moments.track(rows[name][:: 1 + len(rows[name]) // 256].flatten())

    def forward(self, rows: Tensors, prefix: str = "", augment: bool = False) -> Tensor:
        """Of the columns whose names have that prefix. -> (B, Z)"""
        vector = rows[f"{prefix}vector"]
        features = [self.moments.standardise(vector).clamp(-10, 10) if self.normalize else vector]
        for name, cnn in zip(self.images, self.cnns, strict=True):
            images = rows[prefix + name]
            features.append(cnn(random_shift(images) if augment else images))
        return torch.cat(features, -1)


def is_image(space: gym.Space) -> bool:
    return isinstance(space, Box) and common.is_image(space)


def shrink(image: Tensor, size: int) -> Tensor:
    """As (channels, height, width), with stacked frames as channels. uint8 stays so, unless it is made smaller."""
    frames = common.as_frames(image).flatten(0, 1)
    if max(frames.shape[1:]) <= size:
        return frames
    small = F.adaptive_avg_pool2d(frames.float(), (min(frames.shape[1], size), min(frames.shape[2], size)))
    return small.round().to(image.dtype) if image.dtype == torch.uint8 else small


def random_shift(images: Tensor) -> Tensor:
    """DrQ's augmentation: each image moves by up to 1/20 of a side, and its edge fills the gap. (B, C, H, W)"""
    for _ in ("across", "down"):
        side = images.shape[-1]
        offset = torch.randint(-(side // 20), side // 20 + 1, (len(images), 1, 1, 1), device=images.device)
        source = (torch.arange(side, device=images.device) + offset).clamp(0, side - 1)
        images = images.gather(-1, source.expand_as(images)).mT
    return images


class CNN(nn.Module):
    """Convolutions halve the image's sides to 6 or less."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        channels, *sides = shrink(torch.zeros(space.shape), args.image_size).shape
        halvings = max(1, math.ceil(math.log2(max(sides) / 6)))
        depths = [channels] + [args.cnn_depth * 2**i for i in range(halvings)]
        cells = math.prod(math.ceil(side / 2**halvings) for side in sides)

        self.moments = Moments(())
        self.net = nn.Sequential()
        for before, after in pairwise(depths):
            self.net.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.ReLU()])
        self.net.extend([nn.Flatten(), nn.Linear(depths[-1] * cells, IMAGE_FEATURES), nn.LayerNorm(IMAGE_FEATURES)])

    def forward(self, images: Tensor) -> Tensor:
        return self.net(self.moments.standardise(images))


# ---- Normalisation, and the exported policy ----


class Moments(nn.Module):
    """A running mean and variance, a batch at a time (Chan's method)."""

    inherited = False  # from --init, with the weights that depend on it; it is then not refitted

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))

    def inherit(self) -> None:
        """Keep the statistics that came with --init, unless nothing varied. A constant's unit becomes its own size."""
        constant = self.var.sqrt() <= 2e-6 * self.mean.abs() + 2e-12
        self.inherited = bool(self.count) and not constant.all()
        if self.inherited:
            own_size = self.mean.abs() + (self.mean == 0)
            self.var.copy_(torch.where(constant, own_size.square(), self.var))

    def track(self, rows: Tensor) -> None:
        if self.inherited or not rows.numel():
            return
        var, mean = torch.var_mean(rows.to(self.mean), 0, correction=0)
        share = len(rows) / self.count.add_(len(rows))
        deviation = mean - self.mean
        self.mean.add_(share * deviation)
        self.var.lerp_(var + (1 - share) * deviation.square(), share)

    def std(self) -> Tensor:
        return self.var.sqrt().maximum(1e-6 * self.mean.abs()).clamp(min=1e-12)  # never magnify rounding errors

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std()


class Policy(nn.Module):
    """What --export writes. It has no memory."""

    def __init__(self, agent: RLPD) -> None:
        super().__init__()
        self.encoder = agent.encoder
        self.actor = agent.actor
        self.actions = agent.actions
        self.sampled = agent.args.eval_sampled

    def forward(self, obs: Tensor | Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        seen = {name: x[None] for name, x in self.encoder.prepare(obs).items()}
        mean, log_std = self.actor(self.encoder(seen))
        action = sample(mean, log_std)[0] if self.sampled else mean.tanh()
        return self.actions.to_env(action[0]), state


# ---- The command line ----


def continuous_actions(space: gym.Space) -> common.BoxActions:
    remedy = "sac_rnn.py --cell none is SAC for discrete ones, and gail.py learns them from a recording."
    require(not isinstance(space, Discrete), f"This script takes continuous actions, not {space}.\n{remedy}")
    return common.BoxActions(common.action_box(space), skip_fixed=True)


def read_recording(env: common.Recorder, args: Args) -> data.Episodes | None:
    continuous_actions(env.action_space)  # refuse the spaces before any download
    Encoder(env.observation_space, args)
    if args.evaluate or not (args.dataset or args.env_dataset):
        return None
    data.require_same_task(args)
    recording = data.read_transitions(args, env, lambda _: partial(shrink, size=args.image_size))
    common.say(f"Recording: {recording.summary()}")
    return recording


def train(args: Args) -> dict[str, float]:
    args = data.choose_env(common.resolve(args, paper=PAPER), default="folio_envs:Zigzag-v0")
    require(args.env, "This script practises in an environment, and this --dataset names none. Pass --env.")
    common.check_rendering(args, data.make_env)

    with common.Run(args, budget=args.total_timesteps) as run:
        with data.make_env(args) as env:
            recording = read_recording(env, args)
            run.choose(task_defaults(env, recording, args))
            agent = run.build(RLPD, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, recording, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            scores = common.evaluate(player, args, data.make_env)
            run.finish(scores | data.normalised(scores, args))
        data_return = recording.mean_return() if recording else None
        return common.conclude(run, env, player, Policy(agent), agent.actions.facts, data.make_env, "", data_return)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
