"""DAggerFM: DAgger with a data set of fixed size. PVN's controller learns from the oracle's labels on its own rollouts.

    python pvn_dagger.py                           # starts from pvn_supervised.py's default run
    python pvn_dagger.py --init runs/pvn/last.pt

Paper: Blukis et al., Mapping Navigation Instructions to Continuous Control Actions with Position-Visitation Prediction,
CoRL 2018, https://arxiv.org/abs/1811.04179. Departure: by default the controller sees stage 1's predictions, as it will
when it is scored, and not the true distributions. docs/pvn_phases.md has the rest.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch

import common
import pvn_supervised as pvn
from common import Count, Fraction, Positive, Whole, require
from pvn_supervised import PVN, Before, Best, Data, Tensors


@dataclass
class Args(pvn.SharedArgs, common.RunArgs):
    """DAggerFM on PVN's stage 2. Rerun a command to resume its run."""

    total_timesteps: Count = 60_000  # training budget, in environment steps; the last iteration is finished
    eval_every: Whole = 10_000  # steps between evaluations on the dev split, which choose best.pt

    inputs: Literal["predicted", "true"] = "predicted"  # the visitation distributions that the controller learns from
    memory_size: Count = 500  # trajectories kept in the aggregated data set before each iteration
    rollouts: Count = 50  # trajectories collected per iteration
    expert_decay: Fraction = 0.92  # in iteration k, the oracle (expert) acts with this probability to the power of k
    minibatch: Count = 64  # time steps per update; an iteration is one epoch over the data set
    lr: Positive = 1e-3  # learning rate
    anneal_lr: bool = True  # anneal the learning rate to 0 over training


def collect(agent: PVN, data: Data, count: int, oracle_share: float, args: Args) -> list[Tensors]:
    """Each flight's views and labels. The oracle labels every step, whoever takes it."""
    source = agent.source if args.inputs == "predicted" else "targets"
    fleet = pvn.Fleet(agent, data, data.tasks(data.pick(count)), data.world.style, source)
    steps = []
    while fleet.flying:
        view = fleet.look()
        label = fleet.labels()
        steps.append((fleet.batch["index"], view, label))
        with torch.no_grad():
            own = agent.controller.act(view, args.stop_threshold)
        oracle_acts = torch.rand_like(own[:, :1]) < oracle_share
        fleet.step(torch.where(oracle_acts, label, own), pvn.LEASH)

    flight, view, label = map(torch.cat, zip(*steps, strict=True))
    return [{"view": view[flight == index], "label": label[flight == index]} for index in range(count)]


class FixedMemory:
    def __init__(self) -> None:
        self.flights: list[Tensors] = []
        self.iteration = 0

    def prune(self, size: int) -> None:
        """At random, so the oracle's first flights fade but an iteration's cost does not grow."""
        kept = torch.randperm(len(self.flights))[:size].tolist()
        self.flights = [self.flights[index] for index in kept]

    def state_dict(self) -> dict[str, Any]:
        return {"flights": self.flights, "iteration": self.iteration}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.flights = saved["flights"]
        self.iteration = saved["iteration"]


def fit(agent: PVN, flights: list[Tensors], optimizer: torch.optim.Optimizer, data: Data, minibatch: int) -> Tensors:
    """One epoch of behaviour cloning."""
    view = torch.cat([flight["view"].to(data.device) for flight in flights])
    label = torch.cat([flight["label"].to(data.device) for flight in flights])
    updates = max(1, len(view) // minibatch)
    for rows in torch.randperm(len(view)).tensor_split(updates):
        metrics = pvn.descend(optimizer, {"control": pvn.control_loss(agent.controller, view[rows], label[rows])})
    return metrics


def learn(agent: PVN, data: Data, before: Before, run: common.Run, args: Args) -> None:
    remedy = "Train it with pvn_supervised.py, or pass --inputs true."
    require(agent.source != "targets" or args.inputs == "true", f"{args.init} has no trained stage 1. {remedy}")
    agent.controller.trained.fill_(True)
    optimizer = torch.optim.Adam(agent.controller.parameters(), args.lr, fused=True)
    memory = FixedMemory()
    best = Best(run)
    run.start(data.env, agent, None, data.sources, optimizer=optimizer, memory=memory, best=best)
    before.measure(agent, data, run)

    if run.step == 0:  # the data set begins as the oracle's own flights
        for group in pvn.in_groups(range(args.memory_size)):
            memory.flights += collect(agent, data, len(group), 1, args)

    while run.step < run.budget:
        oracle_share = args.expert_decay**memory.iteration
        memory.prune(args.memory_size)
        new = collect(agent, data, args.rollouts, oracle_share, args)
        memory.flights += new

        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - run.step / run.budget)
        metrics = fit(agent, memory.flights, optimizer, data, args.minibatch)
        memory.iteration += 1
        run.step += sum(len(flight["label"]) for flight in new)

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log({**metrics, "charts/oracle_share": oracle_share})
        if run.due("dev", args.eval_every) or run.step >= run.budget:
            best.consider_flying(agent, data)
        run.checkpoint()


def train(args: Args) -> dict[str, float]:
    args = pvn.with_start(args)
    with common.Run(args, args.total_timesteps, files=["best.pt"], keep_best=False) as run:
        agent, data = pvn.build(args, run.device)
        before = Before()
        agent.before = before
        if args.evaluate:
            run.load(agent, args.evaluate)
        else:
            learn(agent, data, before, run, args)
        return pvn.conclude(agent, data, run, before.scores(args), plot="dev/success_rate")


if __name__ == "__main__":
    train(common.parse_args(Args))
