"""The least that a script can be. The tests of common/ run on it, once, in place of every real script."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import common


@dataclass
class Args(common.RunArgs):
    """Regress the reward on random rows of a replay, and act by the same weights."""

    total_timesteps: common.Count = 60  # the budget
    buffer_size: common.Count = 40  # rows kept
    lr: common.Positive = 0.01  # the learning rate

    init: Path | None = None  # start from this checkpoint's weights, taking those that fit


class Toy(nn.Module):
    def __init__(self, observation_space, action_space, device="cpu"):
        super().__init__()
        self.actions = common.BoxActions(common.action_box(action_space))
        self.net = nn.Linear(common.vector_size(observation_space), self.actions.size)

    def forward(self, obs, state):
        return self.actions.to_env(self.net(obs.flatten()).tanh()), state


class Replay:
    def __init__(self, capacity, size):
        self.columns = {"obs": torch.zeros(capacity, size), "reward": torch.zeros(capacity)}
        self.capacity, self.count = capacity, 0


def act(agent, envs):
    with torch.no_grad():
        return torch.vmap(agent)(envs.vectors(), torch.zeros(len(envs), 0))


def make_player(agent):
    return common.Player(lambda envs, _: act(agent, envs), torch.zeros(0))


def learn(agent, env, run, args):
    replay, optimizer = Replay(args.buffer_size, agent.net.in_features), torch.optim.Adam(agent.parameters(), args.lr)
    envs = common.Envs(env, args)
    run.initialise(agent, args.init)
    run.start(envs, agent, replay, optimizer=optimizer)
    while run.step < args.total_timesteps:
        envs.reset()
        actions, _ = act(agent, envs)
        envs.step(actions + 0.3 * torch.randn_like(actions))
        for obs, reward in zip(envs.vectors(), envs.reward, strict=True):
            replay.columns["obs"][replay.count % replay.capacity] = obs
            replay.columns["reward"][replay.count % replay.capacity] = reward
            replay.count += 1
        run.step = envs.total_steps
        run.log_episodes(envs)

        rows = torch.randint(min(replay.count, replay.capacity), (4,))
        loss = (agent.net(replay.columns["obs"][rows]) - replay.columns["reward"][rows, None]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        common.require_finite({"losses/toy": loss}, run.step)
        if run.due("losses", args.log_every):
            run.log({"losses/toy": loss.detach()})
        if run.evaluation_due():
            run.log_evaluation(common.validate(make_player(agent), args, envs))
        run.checkpoint()


def train(args):
    args = common.resolve(args)
    common.check_rendering(args)

    with common.Run(args, budget=args.total_timesteps) as run:
        with common.make_env(args) as env:
            agent = run.build(Toy, env.observation_space, env.action_space)
            if args.evaluate:
                run.load(agent, args.evaluate)
            else:
                learn(agent, env, run, args)

        if not run.result or args.render:
            run.finish(common.evaluate(make_player(agent), args))
        return common.conclude(run, env, make_player(agent), agent, {})


if __name__ == "__main__":
    train(common.parse_args(Args))
