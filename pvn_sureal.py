"""SuReAL: PPO teaches PVN's controller to follow stage 1, while stage 1 goes on learning from the controller's flights.

    python pvn_sureal.py                                         # starts from pvn_supervised.py's default run
    python pvn_sureal.py --init runs/pvn/last.pt --rounds 0      # PPO alone, with stage 1 frozen
    python pvn_sureal.py --init runs/pvn/last.pt --parallel      # the two loops at once, as two processes

Paper: Blukis et al., Learning to Map Natural Language Instructions to Physical Quadcopter Control using Simulated
Flight, CoRL 2019, https://arxiv.org/abs/1910.09664. Departures (docs/pvn_phases.md has the reasons):
- By default the two loops take turns of a few updates, so that a run is reproducible.
- The path reward's earth mover's distance is sliced into 16 directions.
- The learning rates are annealed to 0, and the entropy coefficient is not.

The file reads: reward, PPO, the supervised loop, the two together, --parallel. Rewards measure distance in cells.
"""

import io
import math
import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Bernoulli, Normal

import common
import pvn_supervised as pvn
from common import Count, Fraction, NonNegative, Positive, Whole, require
from folio_envs.drone.scores import summarise
from pvn_supervised import CELL, CELLS, PVN, Before, Best, Data, Flight, Tensors

Rollout = tuple[int, list[tuple[float, float, float]]]  # a training task's index, and the poses flown
ORPHAN = "supervised.pt"  # with --parallel, where the second process leaves its state if the first one dies


@dataclass
class Args(pvn.SharedArgs, common.RunArgs):
    """PPO on PVN's stage 2, alone or as SuReAL. Rerun a command to resume its run."""

    total_timesteps: Count = 120_000  # training budget, in environment steps; the last iteration is finished
    eval_every: Whole = 30_000  # steps between evaluations on the dev split, which choose best.pt
    anneal_lr: bool = True  # anneal both loops' learning rates to 0 over training

    # PPO
    rollouts: Count = 20  # episodes collected per iteration
    common_only: bool = False  # fly only the layouts that both domains have; supervision still uses them all
    minibatches: Count = 8  # minibatches in the one epoch over an iteration's steps
    lr: Positive = 2.5e-4  # learning rate of the policy and the value function
    gamma: Fraction = 0.99  # γ, the discount factor
    clip: Positive = 0.1  # ε, the clipping range of the probability ratio and of the value
    entropy_bonus: NonNegative = 1e-3  # coefficient of the entropy bonus

    # The supervised loop
    rounds: Whole = 3  # supervised updates after each iteration of PPO; 0 is PPO alone, with stage 1 frozen
    supervised_lr: Positive = 5e-4  # learning rate of stage 1, and of the Wasserstein critic
    own_share: Fraction = 0.5  # fraction of its simulator episodes that are the policy's rollouts, not the oracle's
    memory_size: Count = 2000  # how many of the policy's newest rollouts it keeps
    batch_size: Count = 2  # episodes in each stage 1 loss J
    plan_every: Count = 1  # predict at every so many of an episode's frames
    yaw_noise: NonNegative = 0.0  # data augmentation: σ of the start frame's random rotation, in radians
    real_weight: NonNegative = 0.05  # with two domains: weight of the real domain's visitation and language losses
    critic_steps: Whole = 5  # with two domains: critic updates per model update; 0 drops the critic and W
    parallel: bool = False  # run the supervised loop freely in a second process; such a run is not reproducible
    supervised_device: str = ""  # that process's device; by default --device

    UNSTORED = (*pvn.SharedArgs.UNSTORED, "supervised_device")


# ---- The reward: intrinsic, since it reads stage 1's prediction and never the true path ----


class Reward:
    """r = 0.3 ΔΦ + ΔE - 0.04 - A + [last] (-0.5 W(stop, goal) - 3 P(goal unobserved)) - [strayed], for a fleet.

    -Φ is the distance from the cells flown to the predicted path, and E the most that the goal has seemed observed.
    A is how far the action lies out of range, and W the expected distance from the drone to the predicted goal.
    """

    def __init__(self, start: Tensor) -> None:
        self.cells = pvn.world_cells(start[:1]).reshape(-1, 2) / CELL
        angles = torch.arange(16, device=start.device) * math.pi / 16
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        along, self.order = (directions @ self.cells.T).sort()
        self.gaps = along.diff()

        self.position = start[:, :2] / CELL
        self.flown = start.new_zeros(len(start), CELLS**2)
        self.potential: Tensor | None = None  # 0.3 Φ + E
        self.explored = start.new_zeros(len(start))  # E

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        """Sliced earth mover's (Wasserstein) distance: on a line, the area between two CDFs. (B, cells) -> (B,)"""
        surplus = (p - q)[:, self.order].cumsum(2)[..., :-1]
        areas = (surplus.abs() * self.gaps).sum(2)  # (B, directions)
        return math.pi / 2 * areas.mean(1)  # on average, a projection keeps 2 / π of a length

    def __call__(
        self, rows: Tensor, visits: Tensor, action: Tensor, position: Tensor, last: Tensor, strayed: Tensor
    ) -> Tensor:
        """For the fleet's `rows`: `visits` is from before the action, and `position` from after it."""
        position = position / CELL
        goal_unseen = pvn.unseen(visits)[:, 1]
        path, goal = F.normalize(visits.flatten(2) + 1e-12, p=1, dim=2).unbind(1)
        for share in torch.linspace(0, 1, 6).tolist():  # mark the cells that this step crossed
            x, y = self.position[rows].lerp(position, share).long().clamp(0, CELLS - 1).T
            self.flown[rows, x * CELLS + y] = 1
        self.position[rows] = position

        self.explored[rows] = self.explored[rows].maximum(1 - goal_unseen)
        to_path = self.distance(F.normalize(self.flown[rows], p=1), path)  # -Φ
        potential = self.explored[rows] - 0.3 * to_path
        if self.potential is None:
            self.potential = potential.clone()
        gain = potential - self.potential[rows]
        self.potential[rows] = potential

        speed, turn = action[:, 0], action[:, 1]
        excess = (speed - speed.clamp(-0.5, 1.7)).abs() + (turn - turn.clamp(-2, 2)).abs()  # A
        to_goal = (goal * (self.cells - position[:, None]).norm(dim=2)).sum(1)  # W(stop, goal)
        cost_of_stopping = 0.5 * to_goal + 3 * goal_unseen
        return gain - 0.04 - excess.clamp(max=2) - last * cost_of_stopping - strayed


# ---- PPO on stage 2 ----


def policy(agent: PVN, view: Tensor) -> tuple[Normal, Bernoulli]:
    mean, std, stop = agent.controller(view)
    pvn.finite(mean + std, "Stage 2's action")
    return Normal(mean, std, validate_args=False), Bernoulli(logits=stop, validate_args=False)


def log_prob(move: Normal, stop: Bernoulli, action: Tensor) -> Tensor:
    """Of the sample as drawn, before the simulator clips it."""
    return move.log_prob(action[:, :2]).sum(1) + stop.log_prob(action[:, 2])


@torch.no_grad()
def collect(agent: PVN, value: nn.Module, data: Data, args: Args) -> tuple[Tensors, list[Rollout], dict[str, float]]:
    indices = data.pick(args.rollouts, data.common if args.common_only else None)
    fleet = pvn.Fleet(agent, data, data.tasks(indices), data.world.style, agent.source)
    reward = Reward(fleet.batch["start"])
    steps = []
    while fleet.flying:
        view = fleet.look()
        rows = fleet.batch["index"]
        flights = fleet.flying
        move, stop = policy(agent, view)
        action = torch.cat([move.sample(), stop.sample()[:, None]], 1)
        fleet.step(action, pvn.LEASH)

        position = data.tensor([flight.poses[-1][:2] for flight in flights])
        last = data.tensor([flight not in fleet.flying for flight in flights])
        strayed = data.tensor([flight.distance_from_path() > pvn.LEASH for flight in flights])
        step = {"rows": rows, "view": view, "action": action, "log_prob": log_prob(move, stop, action)}
        steps.append(step | {"reward": reward(rows, fleet.visits, action, position, last, strayed)})

    later = steps[0]["reward"].new_zeros(args.rollouts)
    for step in reversed(steps):  # Monte-Carlo returns. A time limit is rewarded as a stop, so nothing bootstraps
        step["return"] = step["reward"] + args.gamma * later[step["rows"]]
        later[step["rows"]] = step["return"]

    batch = {key: torch.cat([step[key] for step in steps]) for key in steps[0]}
    batch["value"] = value(batch["view"])
    advantage = batch["return"] - batch["value"]
    batch["advantage"] = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

    charts = {
        "charts/intrinsic_return": batch["reward"].sum().item() / args.rollouts,
        "charts/episodic_return": summarise(fleet.flights)["success_rate"],
        "charts/episodic_length": len(advantage) / args.rollouts,
    }
    rollouts = [(index, flight.poses) for index, flight in zip(indices, fleet.flights, strict=True)]
    return batch, rollouts, charts


def ppo_losses(agent: PVN, value: nn.Module, batch: Tensors, args: Args) -> Tensors:
    move, stop = policy(agent, batch["view"])
    ratio = (log_prob(move, stop, batch["action"]) - batch["log_prob"]).exp()
    unclipped_gain = ratio * batch["advantage"]
    clipped_gain = ratio.clamp(1 - args.clip, 1 + args.clip) * batch["advantage"]
    gain = torch.minimum(unclipped_gain, clipped_gain)

    estimate = value(batch["view"])
    clipped = estimate.clamp(batch["value"] - args.clip, batch["value"] + args.clip)
    error = torch.maximum((estimate - batch["return"]).square(), (clipped - batch["return"]).square())

    entropy = move.entropy().sum(1) + stop.entropy()
    return {"policy": -gain.mean(), "value": 0.5 * error.mean(), "entropy": -args.entropy_bonus * entropy.mean()}


def ppo_epoch(agent: PVN, value: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensors, args: Args) -> Tensors:
    steps = len(batch["view"])
    for rows in torch.randperm(steps).tensor_split(min(args.minibatches, steps)):
        minibatch = {key: column[rows] for key, column in batch.items()}
        metrics = pvn.descend(optimizer, ppo_losses(agent, value, minibatch, args), most_norm=1)
    return metrics


# ---- The supervised loop. With two domains, it is pvn_bidomain.py's ----


class Critic(nn.Module):
    """D scores one frame's features. Its weights are clipped to ±0.01, which bounds its Lipschitz constant."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([channels, 8, 16, 16, 32]):
            layers += [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * 32, 1, bias=False))
        self.clip()

    @torch.no_grad()
    def clip(self) -> None:
        for weight in self.parameters():
            weight.clamp_(-0.01, 0.01)

    def forward(self, real: Tensor, sim: Tensor) -> Tensor:
        """W = mean D(real) - mean D(sim), which estimates how far apart the domains' features are. (..., C, 24, 32)"""
        return self.net(real.flatten(0, -4)).mean() - self.net(sim.flatten(0, -4)).mean()


@torch.no_grad()
def fresh_features(agent: PVN, data: Data, style: str) -> Tensor:
    flights = data.demonstrations(agent.args.batch_size, style, data.common)
    return agent.eyes(style)(data.batch(flights, style)["images"])


def critic_step(critic: Critic, optimizer: torch.optim.Optimizer, real: Tensor, sim: Tensor) -> Tensor:
    """One step of gradient ascent on W, which it returns."""
    gap = critic(real, sim)
    pvn.descend(optimizer, {"critic": -gap})
    critic.clip()
    return gap.detach()


def two_domain_losses(agent: PVN, critic: Critic, data: Data, more: list[Flight], args: Args) -> Tensors:
    """(J_real + J_sim + one J for each batch of `more`) / 3 + W. The first two and W use the common layouts alone."""
    flights = data.demonstrations(args.batch_size, "real", data.common)
    real, in_real = pvn.perception_losses(agent, data, flights, "real")
    flights = data.demonstrations(args.batch_size, "sim", data.common)
    sim, in_sim = pvn.perception_losses(agent, data, flights, "sim")
    real |= {name: args.real_weight * real[name] for name in ("visitation", "language")}  # real data are few

    losses = {"real": pvn.total(real) / 3, "sim": pvn.total(sim) / 3}
    if more:
        others, _ = pvn.perception_losses(agent, data, more, "sim")
        losses["sim_only"] = len(more) / args.batch_size * pvn.total(others) / 3
    if args.critic_steps:
        losses["gap"] = critic(in_real["features"], in_sim["features"])
    return losses


class Supervisor:
    """Trains stage 1 on the states that the policy visits. The targets still come from the reference path."""

    def __init__(self, agent: PVN, data: Data, args: Args) -> None:
        self.agent = agent
        self.data = data
        self.args = args
        self.critic = Critic(args.channels).to(data.device)
        agent.critic = self.critic
        self.optimizers = {
            "model": torch.optim.Adam(
                agent.stage_one().parameters(), args.supervised_lr, weight_decay=1e-8, fused=True
            ),
            "critic": torch.optim.Adam(self.critic.parameters(), args.supervised_lr, fused=True),
        }
        self.networks = nn.ModuleList([agent.stage_one(), self.critic])
        self.rollouts: list[Rollout] = []
        self.updates = 0

    def take(self, rollouts: list[Rollout]) -> None:
        self.rollouts = (self.rollouts + rollouts)[-self.args.memory_size :]

    def sim_flights(self, count: int) -> list[Flight]:
        """The oracle's, and a share of the policy's own."""
        own = 0
        if self.rollouts:
            own = int((torch.rand(count) < self.args.own_share).sum())
        flights = self.data.demonstrations(count - own, self.data.world.style)
        for _ in range(own):
            index, poses = self.rollouts[int(torch.randint(len(self.rollouts), ()))]
            (task,) = self.data.tasks([index])
            flight = self.data.world.begin(task)
            flight.poses = poses
            flights.append(flight)
        return flights

    def train(self, lr_share: float) -> Tensors:
        agent = self.agent
        data = self.data
        args = self.args
        metrics: Tensors = {}
        self.optimizers["model"].param_groups[0]["lr"] = lr_share * args.supervised_lr
        for _ in range(args.rounds):
            flights = self.sim_flights(3 * args.batch_size)
            if agent.real_image.trained:
                for _ in range(args.critic_steps):
                    real = fresh_features(agent, data, "real")
                    sim = fresh_features(agent, data, "sim")
                    critic_step(self.critic, self.optimizers["critic"], real, sim)
                losses = two_domain_losses(agent, self.critic, data, flights, args)
            else:
                losses, _ = pvn.perception_losses(agent, data, flights, data.world.style)

            metrics = pvn.descend(self.optimizers["model"], losses)
            metrics["losses/supervised_grad_norm"] = metrics.pop("losses/grad_norm")
            self.updates += 1
        return metrics

    def state_dict(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return optimizers | {"networks": self.networks.state_dict(), "rollouts": self.rollouts, "updates": self.updates}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.networks.load_state_dict(saved["networks"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(saved[name])
        self.rollouts = saved["rollouts"]
        self.updates = saved["updates"]


# ---- The two loops together ----


def learn(agent: PVN, value: nn.Module, data: Data, before: Before, run: common.Run, args: Args) -> None:
    require(agent.image.trained and agent.controller.trained, f"{args.init} lacks a trained stage. Train both first.")
    needs_common = args.common_only or (args.rounds and agent.real_image.trained)
    remedy = "Use more layouts, or drop --common-only and pass --rounds 0."
    require(len(data.common) or not needs_common, f"No training layout in use has a second domain. {remedy}")

    supervisor = Supervisor(agent, data, args)
    best = Best(run)
    pvn.take_over(args, critic=supervisor.critic, value=value)
    optimizer = torch.optim.Adam([*agent.controller.parameters(), *value.parameters()], args.lr, eps=1e-5, fused=True)
    run.start(data.env, agent, None, data.sources, optimizer=optimizer, supervisor=supervisor, best=best)
    before.measure(agent, data, run)

    with ExitStack() as stack:
        pipe = None
        if args.parallel and not run.result:
            pipe = stack.enter_context(second_process(supervisor, run))

        while run.step < run.budget:
            lr_share = 1 - run.step / run.budget if args.anneal_lr else 1.0
            optimizer.param_groups[0]["lr"] = lr_share * args.lr

            batch, rollouts, charts = collect(agent, value, data, args)
            metrics = ppo_epoch(agent, value, optimizer, batch, args)
            run.step += len(batch["view"])

            supervisor.take(rollouts)
            if pipe:
                metrics |= exchange(pipe, supervisor, lr_share, run)
            else:
                metrics |= supervisor.train(lr_share)

            common.require_finite(metrics, run.step)
            if run.due("losses", args.log_every):
                run.log({**metrics, **charts, "charts/supervised_updates": supervisor.updates})
            if run.due("dev", args.eval_every) or run.step >= run.budget:
                best.consider_flying(agent, data)
            run.checkpoint()


# ---- --parallel: the supervised loop offers its state after each few updates, and is answered with the rollouts ----


def send(pipe: Connection, message: Any) -> None:
    """As bytes. A tensor would travel as shared memory, which is lost with its process."""
    buffer = io.BytesIO()
    torch.save(message, buffer)
    pipe.send_bytes(buffer.getvalue())


def receive(pipe: Connection) -> Any:
    return torch.load(io.BytesIO(pipe.recv_bytes()), map_location="cpu", weights_only=True)


def exchange(pipe: Connection, supervisor: Supervisor, lr_share: float, run: common.Run) -> Tensors:
    """Take the newest stage 1, if there is one, without waiting for it."""
    try:
        if not pipe.poll():
            return {}
        state, metrics = receive(pipe)
        send(pipe, (supervisor.rollouts, lr_share))
    except (EOFError, OSError):
        run.logger.flush()
        run.save()
        problem = f"The supervised process has ended, so the run is saved at step {run.step}."
        raise common.UserError(f"{problem} The same command, without --overwrite, continues it.") from None
    supervisor.load_state_dict(state | {"rollouts": supervisor.rollouts})
    return metrics


def supervise(pipe: Connection, args: Args, orphan: Path) -> None:
    """The second process. If the first one dies, it leaves its state in `orphan` for the rerun."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process answers Ctrl-C
    torch.set_num_threads(args.threads)
    agent, data = pvn.build(args, common.pick_device(args.supervised_device or args.device))
    supervisor = Supervisor(agent, data, args)
    try:
        supervisor.load_state_dict(receive(pipe))
        torch.manual_seed(args.seed + 1 + supervisor.updates)
        metrics: Tensors = {}
        while True:
            send(pipe, (supervisor.state_dict() | {"rollouts": []}, metrics))
            supervisor.rollouts, lr_share = receive(pipe)
            metrics = supervisor.train(lr_share)
    except (EOFError, ConnectionError):
        common.files.save(supervisor.state_dict(), orphan)


@contextmanager
def second_process(supervisor: Supervisor, run: common.Run) -> Iterator[Connection]:
    common.run_dir.check_outputs(run.dir, [ORPHAN], run.sources)
    orphan = run.file(ORPHAN)
    if orphan.exists():
        left = common.files.load(orphan)
        if left["updates"] > supervisor.updates:
            supervisor.load_state_dict(left)

    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    process = context.Process(target=supervise, args=(far_end, supervisor.args, orphan))
    process.start()
    far_end.close()
    try:
        send(pipe, supervisor.state_dict())
        yield pipe
    finally:
        process.kill()
        process.join()


def train(args: Args) -> dict[str, float]:
    args = common.resolve(args)
    require(args.rounds or not args.parallel, "--parallel needs a supervised loop. Raise --rounds above 0.")
    common.pick_device(args.supervised_device or "cpu", "--supervised-device")
    args = pvn.with_start(args)
    files = ["best.pt", ORPHAN] if args.parallel else ["best.pt"]
    with common.Run(args, args.total_timesteps, files=files, keep_best=False) as run:
        agent, data = pvn.build(args, run.device)
        value = nn.Sequential(pvn.Trunk(), nn.Linear(32, 1), nn.Flatten(0)).to(run.device)
        agent.value = value
        before = Before()
        agent.before = before
        if args.evaluate:
            run.load(agent, args.evaluate)
        else:
            learn(agent, value, data, before, run, args)
        return pvn.conclude(agent, data, run, before.scores(args), plot="dev/success_rate")


if __name__ == "__main__":
    train(common.parse_args(Args))
