"""PVN with sim-to-real domain adaptation: each domain has its own CNN, and a Wasserstein critic aligns their features.

    python pvn_bidomain.py                           # starts from pvn_supervised.py's default run
    python pvn_bidomain.py --init runs/pvn/last.pt

Paper: Blukis et al., Learning to Map Natural Language Instructions to Physical Quadcopter Control using Simulated
Flight, CoRL 2019, https://arxiv.org/abs/1910.09664. Here "real" is a stand-in: a second style of the simulator, given
for a tenth of the training layouts. docs/pvn_phases.md shows how to supply real frames, and lists the departures.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

import common
import pvn_supervised as pvn
from common import Count, NonNegative, Positive, Whole, require
from pvn_supervised import PVN, Before, Best, Data, Flight, Tensors


@dataclass
class Args(pvn.SharedArgs, common.RunArgs):
    """PVN's stage 1, in two domains. Rerun a command to resume its run."""

    total_timesteps: Count = 1000  # training budget, in updates of the model
    eval_every: Whole = 250  # updates between evaluations on the dev split, which choose best.pt
    batch_size: Count = 2  # episodes in each stage 1 loss J, and from each domain in a critic update

    sim_only: Whole = 3  # extra simulator batches per update, from any layout; 0 uses only those in both domains
    real_episodes: Whole = 0  # train on at most this many episodes of the real domain, evenly spaced; 0 is all
    real_weight: NonNegative = 0.05  # weight of the visitation and language losses in the real domain
    critic_steps: Whole = 5  # critic updates per model update; 0 drops the critic and the Wasserstein loss W
    observer: bool = False  # also train a second critic, which measures the domain gap and sends no gradient
    lr: Positive = 1e-3  # learning rate of the model and the critics
    anneal_lr: bool = True  # anneal the model's learning rate to 0 over training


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


def learn(agent: PVN, critics: dict[str, Critic], data: Data, before: Before, run: common.Run, args: Args) -> None:
    require(agent.image.trained and agent.controller.trained, f"{args.init} lacks a trained stage. Train both first.")
    require(len(data.common), "No training layout in use has a second domain. docs/drone.md says which do.")
    if 0 < args.real_episodes < len(data.common):
        data.common = data.common[torch.linspace(0, len(data.common) - 1, args.real_episodes).long()]
    if not agent.real_image.trained:
        agent.real_image.load_state_dict(agent.image.state_dict())  # so the run begins as the sim-only model

    pvn.take_over(args, **critics)
    optimizer = torch.optim.Adam(agent.stage_one().parameters(), args.lr, weight_decay=1e-8, fused=True)
    optimizers = {name: torch.optim.Adam(critic.parameters(), args.lr, fused=True) for name, critic in critics.items()}
    best = Best(run)
    run.start(data.env, agent, None, data.sources, optimizer=optimizer, best=best, **optimizers)
    before.measure(agent, data, run)

    while run.step < run.budget:
        gaps = {}
        for _ in range(args.critic_steps):
            real = fresh_features(agent, data, "real")
            sim = fresh_features(agent, data, "sim")
            gaps["charts/gap"] = critic_step(critics["critic"], optimizers["critic"], real, sim)
        if args.observer:
            with common.own_random_state(run.step):  # or its draws would change the training
                real = fresh_features(agent, data, "real")
                sim = fresh_features(agent, data, "sim")
            gaps["charts/observed_gap"] = critic_step(critics["observer"], optimizers["observer"], real, sim)

        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - run.step / run.budget)
        more = data.demonstrations(args.sim_only * args.batch_size, "sim")
        losses = two_domain_losses(agent, critics["critic"], data, more, args)
        metrics = pvn.descend(optimizer, losses) | gaps
        run.step += 1

        common.require_finite(metrics, run.step)
        if run.due("losses", args.log_every):
            run.log(metrics)
        if run.due("dev", args.eval_every) or run.step >= run.budget:
            best.consider_flying(agent, data)
        run.checkpoint()


def train(args: Args) -> dict[str, float]:
    args = pvn.with_start(args)
    with common.Run(args, args.total_timesteps, files=["best.pt"], keep_best=False) as run:
        agent, data = pvn.build(args, run.device)
        critics = {name: Critic(args.channels).to(run.device) for name in ("critic", "observer")}
        agent.critic = critics["critic"]
        agent.observer = critics["observer"]
        before = Before()
        agent.before = before
        if args.evaluate:
            run.load(agent, args.evaluate)
        else:
            learn(agent, critics, data, before, run, args)
        return pvn.conclude(agent, data, run, before.scores(args), plot="dev/success_rate")


if __name__ == "__main__":
    train(common.parse_args(Args))
