"""Flow Q-learning (FQL) with action chunks: offline RL from a recording, and then online by practice.

    python fql.py                                            # a road with two ways to go, one of them better
    python fql.py --env my_module:MyEnv-v0 --dataset my_data.hdf5
    python fql.py --dataset my_data.hdf5 --export            # with no environment, offline alone

Papers: Park, Li and Levine, Flow Q-Learning, ICML 2025, https://arxiv.org/abs/2502.02538; and for the chunks, Li, Zhou
and Levine, Reinforcement Learning with Action Chunking, 2025, https://arxiv.org/abs/2507.07969.
Departures from them (docs/fql.md has the reasons):
- α is a Lagrange multiplier, which holds the policy's distance from the flow at a share of the data's own variance.
- A chunk that an episode's end cuts short still teaches the critics.
- Where actions are positions, the networks see a chunk as its offset from a linear prediction.
- Online, half of each batch is the agent's own. Observations are standardised, and rewards scaled.
- Smaller networks. `--preset paper` has the authors' settings.

The file reads: networks, losses, update, acting, replay buffer, loop. Normalisation and the command line follow.
Shapes: B chunks of H actions, E critics; S state, A action. A network takes a chunk flattened, as H A numbers.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Count, Discount, Fraction, FromTask, Layers, NonNegative, Positive, Size, Whole, require
from folio_envs import data

Tensors = dict[str, Tensor]


@dataclass
class Args(data.DataArgs, common.RunArgs):
    """Flow Q-learning, offline and then online. Rerun a command to resume its run."""

    env: str = ""  # Gymnasium id; by default the dataset's own, or with no dataset folio_envs:Stitch-v0
    offline_updates: FromTask[Whole] = 30_000  # updates on the recording alone, which are the run's first steps
    total_timesteps: FromTask[Whole] = 50_000  # environment steps after those; 0 is offline alone
    init: Path | None = None  # initialise from this checkpoint's weights, taking those that fit
    preset: Literal["paper"] | None = None  # the authors' hyperparameters; other flags override them
    eval_every: FromTask[Whole] = 10_000  # steps between evaluations during training, which choose best.pt; 0 is none

    # Chunks and batches
    horizon: FromTask[Size] = 5  # H, the actions in a chunk, which all run open-loop; 1 is plain FQL
    short_chunks: bool = True  # the critics also learn from chunks that an episode's end cuts short
    offsets: FromTask[bool] = False  # the networks see a chunk as its offset from a linear prediction from the state
    batch_size: Count = 128  # B, chunks per update
    offline_ratio: Fraction | None = 0.5  # online, the recording's share of a batch; None draws all rows alike
    prefill: Whole = 1000  # environment steps before updates go on; by default at most 3/5 of them
    update_every: Positive = 1.0  # environment steps per update
    buffer_size: Count = 1_000_000  # capacity for the agent's own transitions; the recording is never overwritten

    # The policy
    flow_steps: Count = 10  # K, Euler steps from noise to a chunk
    target_distance: FromTask[NonNegative] = 0.25  # κ: α keeps the distillation loss at κ times the data's variance
    alpha: Positive = 100.0  # α, the weight of the distillation loss at the start
    alpha_lr: NonNegative = 3e-3  # the most that log α changes in an update; 0 fixes α
    normalize_q_loss: bool = False  # divide the Q loss by the mean of |Q|, as the authors advise with a fixed α

    # The critics
    num_q: Size = 2  # E, critics in the ensemble
    q_agg: Literal["mean", "min"] = "mean"  # of the target critics' values
    gamma: FromTask[Discount] = 0.99  # γ, the discount factor of one environment step
    tau: Fraction = 0.01  # τ, the Polyak averaging rate of the target critics

    # The networks
    units: FromTask[Size] = 256  # width of every hidden layer
    layers: Layers = 3  # hidden layers of each network
    tanh_gelu: bool = False  # GELU's tanh approximation, which is slower on a CPU
    lr: Positive = 6e-4  # Adam's learning rate
    normalize: bool = True  # standardise observations, and scale rewards to a root mean square of 1
    precision: Literal["auto", "float32", "bf16"] = "auto"  # of updates; auto takes bf16 where a CPU is quicker with it

    def fitted_defaults(self) -> dict[str, Any]:
        own = {"prefill": min(self.prefill, self.total_timesteps * 3 // 5)} if self.total_timesteps else {}
        inherited = ("horizon", "offsets", "units", "layers", "num_q", "normalize", "tanh_gelu")
        return own | common.as_trained(self.init, *inherited)


PAPER: dict[str, Any] = {
    "offline_updates": 1_000_000, "total_timesteps": 1_000_000, "eval_every": 100_000, "horizon": 5,
    "short_chunks": False, "batch_size": 256, "offline_ratio": None, "prefill": 5000, "alpha_lr": 0.0, "gamma": 0.99,
    "tau": 0.005, "units": 512, "layers": 4, "tanh_gelu": True, "lr": 3e-4, "normalize": False, "precision": "float32",
    "offsets": False,
}  # fmt: skip


def task_defaults(env: common.Recorder, recording: data.Episodes, args: Args) -> dict[str, Any]:
    """A chunk runs open-loop, which suits slow actions. A longer one has more ways to leave the data, so less room."""
    spans = recording.shuffled_spans()
    steps = env.time_limit or max(stop - first for first, stop in spans)  # in an episode
    small = common.count_numbers(env.observation_space) + common.count_numbers(env.action_space) <= 6
    control = data.Control(recording, spans)
    slowness = min(control.autocorrelation(lag) for lag in range(1, 5))
    updates = 5000 if small else min(max(len(recording.end) // 10, 30_000), 200_000)
    actual_updates = updates if args.is_undecided("offline_updates") else args.offline_updates
    horizon = 5 if slowness > 0.5 and steps >= 100 else 1
    chunk_size = (horizon if args.is_undecided("horizon") else args.horizon) * common.count_numbers(env.action_space)
    return {
        "offline_updates": updates,
        "total_timesteps": min(max((100 if small else 250) * steps, 2000), 50_000) if args.env else 0,
        "eval_every": min(actual_updates or updates, 50_000) // 2,
        "horizon": horizon,
        "offsets": bool(control.position()),  # actions are positions to move to, and the present one is observed
        "target_distance": round(2 / chunk_size ** (2 / 3), 2),
        "gamma": round(min(max(1 - 2 / steps, 0.95), 0.99), 3),
        "units": 64 if small else 256,
    }


# ---- The networks ----


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def gelu(args: Args) -> nn.GELU:
    return nn.GELU("tanh" if args.tanh_gelu else "none")


class MLP(nn.Module):
    """The flow's velocity v(s, x, t), or the one-step policy μ(s, z). -> (B, H A)"""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for before, after in pairwise([inputs] + [args.units] * args.layers):
            self.hidden.extend([linear(before, after), gelu(args)])
        self.output = linear(args.units, outputs)

    def forward(self, *parts: Tensor) -> Tensor:
        return in_float32(self.output, self.hidden(torch.cat(parts, -1)))


def in_float32(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a last layer, when the others run in bf16, which resolves a Q of -100 to 0.5."""
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float())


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
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.count = args.num_q
        self.hidden = nn.Sequential()
        for before, after in pairwise([inputs] + [args.units] * args.layers):
            self.hidden.extend([EnsembleLinear(self.count, before, after), gelu(args), EnsembleNorm(self.count, after)])
        self.output = EnsembleLinear(self.count, args.units, 1)

    def forward(self, state: Tensor, chunk: Tensor) -> Tensor:
        """Q_1 .. Q_E. (B, S), (B, H A) -> (E, B)"""
        inputs = torch.cat([state, chunk], -1).expand(self.count, -1, -1)
        return in_float32(self.output, self.hidden(inputs))[..., 0]


# ---- The losses ----


def flow_loss(flow: nn.Module, state: Tensor, chunk: Tensor, valid: Tensor) -> Tensor:
    """mean w (v(s, x_t, t) - (a - x_0))², where x_t = (1 - t) x_0 + t a, with x_0 normal and t uniform."""
    noise = torch.randn_like(chunk)
    t = torch.rand_like(chunk[:, :1])
    velocity = flow(state, torch.lerp(noise, chunk, t), t)
    return (valid * (velocity - (chunk - noise)).square()).mean()


def euler(flow: nn.Module, state: Tensor, x: Tensor, steps: int) -> Tensor:
    """A sample like the data's, not yet clipped: follow dx/dt = v(s, x, t) from the noise at t = 0, to t = 1."""
    for step in range(steps):
        t = torch.full_like(x[:, :1], step / steps)
        x = x + flow(state, x, t) / steps
    return x


def td_target(reward: Tensor, discount: Tensor, next_q: Tensor, q_agg: str) -> Tensor:
    """y = R + γ^n (1 - terminal) Q̄(s', a'), after a chunk of n steps. (B,), (B,), (E, B)"""
    return reward + discount * (next_q.mean(0) if q_agg == "mean" else next_q.amin(0))


def critic_loss(q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """mean w (Q_i(s, a) - y)², over all E critics. (E, B), (B,), (B,)"""
    return (weight * (q - target).square()).mean()


def q_loss(q: Tensor, normalize: bool) -> Tensor:
    """-mean Q_i(s, μ(s, z)), over all E critics. (E, B)"""
    q = q.mean(0)
    return -q.mean() / (q.detach().abs().mean() if normalize else 1)


def variance_given_state(chunk: Tensor, sampled: Tensor, valid: Tensor) -> Tensor:
    """The data's chunk and the flow's are two independent draws, so half their squared distance estimates it."""
    return (valid * (chunk - sampled).square()).sum() / valid.sum() / 2


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: θ̄ ← (1 - τ) θ̄ + τ θ"""
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, tau)


# ---- One update ----


class FQL(nn.Module):
    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, args: Args, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.units = Units(observation_space, action_space, args.normalize)
        state_size = len(self.units.mean)
        chunk_size = args.horizon * self.units.size

        self.offsets = Offsets(state_size, chunk_size)
        self.flow = MLP(state_size + chunk_size + 1, chunk_size, args)
        self.onestep = MLP(state_size + chunk_size, chunk_size, args)
        self.critics = Critics(state_size + chunk_size, args)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Buffer(torch.tensor(math.log(args.alpha)))
        self.to(device)

        trained = [weight for weight in self.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(trained, args.lr, fused=True)
        self.precision = common.pick_precision(args.precision, device, self, args.batch_size)
        self.euler: Any = torch.compile(euler, disable=not args.compile)
        self.update = common.cuda_graph(self.update, args, device, [self.optimizer])  # type: ignore[method-assign]

    def losses(self, batch: Tensors) -> Tensors:
        args = self.args
        state = self.units.standardise(batch["obs"])
        next_state = self.units.standardise(batch["next_obs"])
        chunk = self.offsets.from_chunk(state, batch["action"].flatten(1))
        valid = batch["valid"].repeat_interleave(self.units.size, 1)  # false past the episode's end

        # The one-step policy stays near the flow's chunk for the same noise, and climbs Q.
        noise = torch.randn_like(chunk)
        proposed = self.onestep(state, noise)
        with torch.no_grad():
            sampled = self.offsets.clip(state, self.euler(self.flow, state, noise, args.flow_steps))
        torch.clear_autocast_cache()  # the flow's weights were just cast to bf16 with no gradient, and next need one
        proposed_q = self.critics(state, self.offsets.clip(state, proposed))

        if args.short_chunks:  # the flow supplies the missing actions, so no padding gives an ending away
            chunk = torch.where(valid, chunk, sampled)
        elif args.offsets:  # the next episode's positions would be huge ones
            chunk = valid * chunk
        with torch.no_grad():
            next_chunk = self.offsets.clip(next_state, self.onestep(next_state, torch.randn_like(chunk)))
            next_q = self.targets(next_state, next_chunk)
            target = td_target(batch["reward"] / self.units.reward_scale, batch["discount"], next_q, args.q_agg)
        q = self.critics(state, chunk)

        return {
            "critic": critic_loss(q, target, batch["weight"]),
            "flow": flow_loss(self.flow, state, chunk, valid),
            "distill": (proposed - sampled).square().mean(),
            "q": q_loss(proposed_q, args.normalize_q_loss),
            "variance": variance_given_state(chunk, sampled, valid),
        }

    def update(self, batch: Tensors) -> Tensors:
        """One Adam step on all three networks. Each loss reaches only its own."""
        with self.precision.autocast():
            losses = self.losses(batch)
        alpha = self.log_alpha.exp()
        policy_loss = alpha * losses["distill"] + losses["q"]

        self.optimizer.zero_grad()
        (losses["critic"] + losses["flow"]).backward()
        policy_loss.backward(inputs=list(self.onestep.parameters()))
        follow(self.targets, self.critics, self.args.tau)  # before the step, as the authors' code does
        self.optimizer.step()
        if self.args.alpha_lr:
            self.tune_alpha(losses["distill"], losses["variance"])
        return {f"losses/{name}": loss.detach() for name, loss in losses.items()} | {"losses/alpha": alpha}

    @torch.no_grad()
    def tune_alpha(self, distill: Tensor, variance: Tensor) -> None:
        """Dual ascent on the constraint distill ≤ κ variance. α's limits let it come back soon from either end."""
        allowed = (self.args.target_distance * variance).clamp(min=1e-12)
        excess = (distill / allowed).log().clamp(-1, 1)
        self.log_alpha.add_(self.args.alpha_lr * excess).clamp_(math.log(1e-3), math.log(1e6))


# ---- Acting ----


class Policy(nn.Module):
    """What --export writes. Its state is the count of actions that are left, and the chunk from the latest one on."""

    def __init__(self, agent: FQL) -> None:
        super().__init__()
        self.units = agent.units
        self.offsets = agent.offsets
        self.onestep = agent.onestep
        self.horizon = agent.args.horizon
        self.state_size = 1 + self.horizon * self.units.size

    def act(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The chunk's next action. With none left, as in a state of zeros, it draws a new chunk. -> (B, A)"""
        left, chunk = state[:, :1], state[:, 1:]
        seen = self.units.standardise(obs)
        drawn = self.offsets.to_chunk(seen, self.onestep(seen, common.noise(torch.randn, chunk)))
        chunk = torch.where(left == 0, drawn, chunk.roll(-self.units.size, 1))
        left = torch.where(left == 0, self.horizon, left) - 1
        return chunk[:, : self.units.size], torch.cat([left, chunk], 1)

    def forward(self, obs: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        action, state = self.act(common.flat(obs)[None], state[None])
        return self.units.to_env(action[0]), state[0]


def make_player(agent: FQL) -> common.Player:
    policy = Policy(agent)

    def act(envs: common.Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        action, state = policy.act(envs.vectors(agent.device), state)
        return agent.units.to_env(action), state

    return common.Player(act, torch.zeros(policy.state_size, device=agent.device))


# ---- The replay buffer: one table, with the recording and then a ring of the agent's own transitions ----


class Replay:
    """In the ring the environments take turns, so a row's successor is --num-envs rows later."""

    def __init__(self, recorded: Tensors, pool: Tensor, args: Args) -> None:
        self.args = args
        self.recorded = len(recorded["obs"])
        self.pool = pool  # the recorded rows, each as often as --dataset-weights has it
        self.capacity = min(args.buffer_size, args.total_timesteps + args.num_envs)
        self.count = 0

        size = self.capacity * sum(x[0].nbytes for x in recorded.values())
        common.require_memory(size, f"A replay of {self.capacity:,} rows", "Lower --buffer-size.")
        self.table = {name: torch.cat([x, x.new_zeros(self.capacity, *x.shape[1:])]) for name, x in recorded.items()}
        self.columns = {name: x[self.recorded :] for name, x in self.table.items()}  # the ring, which a run saves

    def add(self, rows: Tensors) -> None:
        for row in common.each_row(rows):
            for name, column in self.columns.items():
                column[self.count % self.capacity] = row[name]
            self.count += 1

    def draw(self) -> tuple[Tensor, Tensor]:
        """Each chunk's rows of the table, and which of them have been written. (B, H), (B, H)"""
        args = self.args
        held = min(self.count, self.capacity)
        ratio = args.offline_ratio
        if ratio is None or not held:
            ratio = len(self.pool) / (len(self.pool) + held)
        offline = round(ratio * args.batch_size)

        steps = torch.arange(args.horizon)
        recorded = self.pool[torch.randint(len(self.pool), (offline, 1))] + steps
        starts = self.count - held + torch.randint(max(held, 1), (args.batch_size - offline, 1))
        numbers = starts + args.num_envs * steps
        rows = torch.cat([recorded.clamp(max=self.recorded - 1), self.recorded + numbers % self.capacity])
        return rows, torch.cat([recorded < self.recorded, numbers < self.count])

    def sample(self, device: torch.device | str = "cpu") -> Tensors:
        return {name: x.to(device) for name, x in chunks(self.table, *self.draw(), self.args).items()}


def chunks(table: Tensors, rows: Tensor, written: Tensor, args: Args) -> Tensors:
    """A chunk as one transition of n steps, with R = Σ γ^k r_k. The authors' has H, and no weight if it is cut."""
    begins_another = F.pad(table["first"][rows[:, 1:]], (1, 0))
    valid = written & (begins_another.cumsum(1) == 0)
    counted = valid if args.short_chunks else torch.ones_like(valid)
    steps = counted.sum(1)  # n
    last = rows.gather(1, steps[:, None] - 1)[:, 0]
    terminal = (counted & table["terminal"][rows]).any(1)  # a time limit is not
    return {
        "obs": table["obs"][rows[:, 0]],
        "action": table["action"][rows],
        "valid": valid,
        "reward": (counted * args.gamma ** torch.arange(args.horizon) * table["reward"][rows]).sum(1),
        "discount": args.gamma**steps * ~terminal,
        "next_obs": table["next_obs"][last],
        "weight": (counted == valid).all(1).float(),
    }


def recorded_transitions(recording: data.Episodes, units: Units) -> Tensors:
    """An episode's last row has no next observation. It is kept only if it terminates, and so needs none."""
    obs = torch.from_numpy(recording.vectors())
    reward, end = map(torch.from_numpy, (recording.reward, recording.end))
    known, terminal = recording.outcomes()
    rows = {
        "obs": obs,
        "action": units.from_flat(recording.tensors()[1]).cpu(),
        "reward": reward.float(),
        "terminal": terminal,
        "first": end.roll(1),
        "next_obs": obs[torch.arange(len(end)) + ~end],
    }
    return {name: x[known] for name, x in rows.items()}


# ---- The loop. A run's steps are the offline updates, and then the environment's steps ----


def learn(agent: FQL, env: common.Recorder, recording: data.Episodes, run: common.Run, args: Args) -> None:
    envs = common.Envs(env, args, data.make_env, first_step=args.offline_updates)
    if args.normalize:
        fit_scales(agent, recording)
    initialise(agent, run, args)
    if args.offsets and not agent.offsets.map.any():  # or else --init brought the map that its weights need
        fit_offsets(agent, recording)
    known, _ = recording.outcomes()
    pool = data.weighted(recording.origins()[known.numpy()], args.dataset_weights)
    replay = Replay(recorded_transitions(recording, agent.units), pool, args)
    policy = Policy(agent)
    memory = common.Memory(state=torch.zeros(len(envs), policy.state_size, device=agent.device))
    run.notices.append(str(agent.precision))
    run.start(envs, agent, replay, recording.files, optimizer=agent.optimizer, memory=memory)

    while run.step < run.budget:
        if run.step < args.offline_updates:
            run.step += 1
            updates = 1
        else:
            replay.add(collect(policy, envs, memory))
            updates = updates_due(run.step - args.offline_updates, envs.total_steps - args.offline_updates, args)
            run.step = envs.total_steps
            run.log_episodes(envs)

        for _ in range(updates):
            metrics = agent.update(replay.sample(agent.device))
            common.require_finite(metrics, run.step)
            if run.due("losses", args.log_every):
                run.log(metrics)
        if run.step == args.offline_updates:
            run.keep("offline.pt")
        if args.env and run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs, data.make_env))
        run.checkpoint()


def initialise(agent: FQL, run: common.Run, args: Args) -> None:
    """For --init. Actions keep the scale at which they were learned, where the environment's bounds allow that."""
    common.require_as_trained(args, args.init, "offsets")
    units = agent.units
    low, high = units.low.clone(), units.high.clone()
    chosen = [agent.log_alpha] if args.alpha != Args.alpha or not args.alpha_lr else []  # then --alpha sets it
    run.initialise(agent, args.init, statistics=Units, keep=chosen)
    if args.env:
        units.low.clamp_(low, high)
        units.high.clamp_(low, high)


@torch.no_grad()
def collect(policy: Policy, envs: common.Envs, memory: common.Memory) -> Tensors:
    """A step in each environment. The policy's noise is all the exploration there is."""
    envs.reset()
    obs = envs.vectors()
    first = envs.first
    state = memory["state"]
    goes_on = ~(first | envs.overruled)  # otherwise the rest of the chunk is dropped
    actions, memory["state"] = policy.act(obs.to(state.device), state * goes_on[:, None].to(state))

    envs.step(policy.units.to_env(actions))
    actions = envs.executed(actions, policy.units.from_env)  # a person or a wrapper may have overruled some
    outcome = {"reward": envs.reward, "terminal": envs.terminated, "next_obs": envs.vectors()}
    return {"obs": obs, "action": actions.cpu(), "first": first} | outcome


def updates_due(previous: int, step: int, args: Args) -> int:
    """How many updates follow the environment steps after `previous`, up to `step`. The prefill earns none."""
    previous = max(previous, args.prefill)
    return max(0, math.floor(step / args.update_every) - math.floor(previous / args.update_every))


# ---- Normalisation ----


class Units(common.BoxActions):
    """The networks see standardised states, each action dimension scaled to [-1, 1], and scaled rewards."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space, clips: bool) -> None:
        state_size = common.vector_size(observation_space)
        super().__init__(common.action_box(action_space), skip_fixed=True)
        self.clips = clips
        self.mean = nn.Buffer(torch.zeros(state_size))
        self.std = nn.Buffer(torch.ones(state_size))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))
        # A checkpoint holds the bounds too, since with no environment they are the range of the data's actions.
        self.low = nn.Buffer(self.low, persistent=True)
        self.high = nn.Buffer(self.high, persistent=True)

    def fit(self, obs: Tensor) -> None:
        std, mean = torch.std_mean(obs, 0, correction=0)
        varies = std > 1e-6 * mean.abs()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(varies, std, mean.abs().clamp(min=1)))  # a constant stays near 0

    def inherit(self) -> None:
        """The statistics came with --init. An entry that was constant there may vary here, so its unit is its size."""
        constant = self.std <= 2e-6 * self.mean.abs() + 2e-12
        if not constant.all():
            own_size = torch.where(self.mean == 0, 1, self.mean.abs())
            self.std.copy_(torch.where(constant, own_size, self.std))

    def standardise(self, obs: Tensor) -> Tensor:
        state = (obs - self.mean) / self.std
        return state.clamp(-10, 10) if self.clips else state


class Offsets(nn.Module):
    """A chunk, less what a linear map of the state predicts, in units of that error. Before `fit`, the chunk itself.

    A position to move to is mostly the present one. What matters is the small rest, which a network would blur.
    """

    def __init__(self, state_size: int, chunk_size: int) -> None:
        super().__init__()
        self.map = nn.Buffer(torch.zeros(1 + state_size, chunk_size))  # the first row is the intercept
        self.scale = nn.Buffer(torch.ones(chunk_size))

    def fit(self, state: Tensor, chunk: Tensor) -> None:
        """Ridge regression. (N, S), (N, H A)"""
        inputs = F.pad(state, (1, 0), value=1).double()
        ridge = 1e-4 * len(inputs) * torch.eye(inputs.shape[1]).to(inputs)
        self.map.copy_(torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ chunk.double()))
        errors = chunk.to(self.map) - self.predict(state.to(self.map))
        self.scale.copy_(errors.square().mean(0).sqrt().clamp(min=0.01))

    def predict(self, state: Tensor) -> Tensor:
        return self.map[0] + in_float32(lambda x: x @ self.map[1:], state)

    def from_chunk(self, state: Tensor, chunk: Tensor) -> Tensor:
        return (chunk - self.predict(state)) / self.scale

    def to_chunk(self, state: Tensor, offsets: Tensor) -> Tensor:
        return (self.predict(state) + self.scale * offsets).clamp(-1, 1)

    def clip(self, state: Tensor, offsets: Tensor) -> Tensor:
        """The nearest offsets whose actions are within their bounds."""
        return self.from_chunk(state, self.to_chunk(state, offsets))


def fit_offsets(agent: FQL, recording: data.Episodes) -> None:
    """On evenly spaced chunks. Past an episode's end, the chunk's first action stands in."""
    table = recorded_transitions(recording, agent.units)
    count = len(table["obs"])
    rows = torch.arange(0, count, 1 + count // 50_000)[:, None] + torch.arange(agent.args.horizon)
    batch = chunks(table, rows.clamp(max=count - 1), rows < count, agent.args)
    actions = torch.where(batch["valid"][..., None], batch["action"], batch["action"][:, :1])
    agent.offsets.fit(agent.units.standardise(batch["obs"].to(agent.device)).cpu(), actions.flatten(1))


def fit_scales(agent: FQL, recording: data.Episodes) -> None:
    """Q starts at the value of earning the mean reward and terminating as often as the data do, not far away at 0."""
    reward = torch.from_numpy(recording.reward).double()
    scale = reward.square().mean().sqrt().item() or 1.0
    agent.units.fit(torch.from_numpy(recording.vectors()))
    agent.units.reward_scale.fill_(scale)

    survival = 1 - recording.terminal.mean().item()
    steady_value = reward.mean().item() / scale / (1 - agent.args.gamma * survival)
    for critics in (agent.critics, agent.targets):
        nn.init.constant_(critics.output.bias, steady_value)


# ---- The command line ----


def open_task(args: Args) -> tuple[common.Recorder, data.Episodes | None]:
    """The environment, or with none its spaces; and unless under --evaluate, the recording."""
    if args.env:
        env = data.make_env(args)
        Units(env.observation_space, env.action_space, args.normalize)  # refuse its spaces before any download
        return env, None if args.evaluate else data.read_offline(args, env)

    common.say("There is no environment, so the policy can neither practise nor be scored. Name one with --env.")
    if args.evaluate:
        units = common.read_checkpoint(args.evaluate)["networks"]["units"]
        return common.Recorder(data.NoEnv(len(units["mean"]), units["low"], units["high"])), None
    recording = data.read_offline(args, None)
    return common.Recorder(data.NoEnv.around(recording)), recording


def train(args: Args) -> dict[str, float]:
    args = data.choose_env(common.resolve(args, paper=PAPER), default="folio_envs:Stitch-v0")
    if not args.env:
        args = replace(args, total_timesteps=0, num_envs=1, env_processes=False)
    common.check_rendering(args, data.make_env)

    with common.Run(args, args.total_timesteps, files=["offline.pt"]) as run:
        env, recording = open_task(args)
        with env:
            if recording is not None:
                common.say(f"Recording: {recording.summary()}")
                run.choose(task_defaults(env, recording, args))
                run.recording = recording.labels()
                if args.total_timesteps:
                    data.require_same_task(args)
            run.head_start = args.offline_updates
            run.budget = args.offline_updates + args.total_timesteps
            require(run.budget, "There is nothing to do. Raise --offline-updates or --total-timesteps.")
            agent = run.build(FQL, env.observation_space, env.action_space, args)
            if args.evaluate:
                run.load(agent, args.evaluate)
            elif recording is not None:
                learn(agent, env, recording, run, args)

        player = make_player(agent)
        if not run.result or args.render:
            scores = common.evaluate(player, args, data.make_env) if args.env else {}
            run.finish(scores | data.normalised(scores, args) if scores else scores)
        policy = Policy(agent)
        facts: dict[str, Any] = {"state_size": policy.state_size, "action_horizon": args.horizon}
        facts |= {"action_low": agent.units.low.tolist(), "action_high": agent.units.high.tolist()}
        plot = "" if args.env else "losses/critic"
        data_return = None if recording is None else recording.mean_return()
        return common.conclude(run, env, player, policy, facts, data.make_env, plot, data_return)


if __name__ == "__main__":
    train(common.parse_args(Args, paper=PAPER))
