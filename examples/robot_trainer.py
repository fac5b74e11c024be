"""Dreamer as two processes that share only a folder: a robot that acts, and a trainer that learns.

    python examples/robot_trainer.py trainer --run-dir runs/robot &
    python examples/robot_trainer.py robot --run-dir runs/robot

Give both the same flags; they are dreamer.py's. The robot runs policy.pt2 with exploration noise and writes one
episodes/episode-N.npz per episode. The trainer takes each file once, updates, and publishes a new policy.pt2.
Either may be stopped and started again. The episodes are the robot's, so --overwrite keeps them and learns them anew.

An episode of T decisions holds, in the environment's units: `observation` (T + 1, ...), or one `observation.KEY`
per Dict entry; `action` (T, ...) as executed; `reward` (T,); `terminated`; and `steps`, counting action repeats.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import common
import dreamer

STEPS_PER_POLICY = 200  # the robot plays at least this long before it waits for a newer policy
POLL_SECONDS = 0.1
POLICY_FILES = ("policy.pt2", "policy.json")  # what the trainer publishes; the episodes are no part of its run


def episode_files(folder: Path) -> list[Path]:
    return sorted((folder / "episodes").glob("episode-*.npz"))


# ---- The robot: torch and policy.pt2, but none of Dreamer's networks. Put your hardware behind `env`. ----


def perturb(action: Tensor, facts: dict[str, Any], noise: float, at_random: bool) -> Tensor:
    """Gaussian noise in half-ranges, or for Discrete actions a random one with probability `noise`."""
    if "action_count" in facts:
        if at_random or torch.rand(()) < noise:
            return facts["action_start"] + torch.randint(facts["action_count"], ())
        return action

    low = torch.tensor(facts["action_low"]).reshape(action.shape)
    high = torch.tensor(facts["action_high"]).reshape(action.shape)
    if at_random:
        return torch.lerp(low, high, torch.rand_like(action))
    return (action + noise * (high - low) / 2 * torch.randn_like(action)).clamp(low, high)


def play(env: common.Recorder, policy: Any, facts: dict[str, Any], noise: float, at_random: bool) -> dict[str, Any]:
    obs, _ = env.reset(seed=int(torch.randint(2**31, ())))
    seen = [common.as_tensors(obs, env.observation_space)]
    actions = []
    rewards = []
    state = torch.zeros(facts["state_size"])

    while env.playing:
        action, state = policy(seen[-1], state)
        action = perturb(action, facts, noise, at_random)
        state[slice(*facts["last_action"])] = action.flatten()  # tell the policy what was really done

        obs, reward, terminated, _, _ = env.step(action.tolist())
        seen.append(common.as_tensors(obs, env.observation_space))
        actions.append(action)
        rewards.append(reward)

    named = [common.by_name(obs) for obs in seen]
    episode = {name: np.stack([obs[name] for obs in named]) for name in named[0]}
    episode |= {"action": np.stack(actions), "reward": np.array(rewards)}
    return episode | {"terminated": terminated, "steps": env.episode_length}


def robot(args: dreamer.Args, folder: Path) -> None:
    torch.set_num_threads(args.threads)
    program = folder / "policy.pt2"
    version = 0
    number = 1 + max((int(path.stem.removeprefix("episode-")) for path in episode_files(folder)), default=-1)
    print(f"The robot starts at episode {number} and waits for {program}", file=sys.stderr)

    with common.make_env(args) as env:
        env.role = "robot"
        while True:
            while not program.exists() or program.stat().st_mtime_ns == version:
                time.sleep(POLL_SECONDS)
            version = program.stat().st_mtime_ns
            with program.open("rb") as file:
                policy = torch.export.load(file).module()
            facts = json.loads((folder / "policy.json").read_text())

            step = facts["step"]
            if step >= args.total_timesteps:
                return
            while step < min(facts["step"] + STEPS_PER_POLICY, args.total_timesteps):
                torch.manual_seed(args.seed * 1_000_003 + number)
                episode = play(env, policy, facts, args.action_noise, at_random=step < args.prefill)
                with common.write_atomically(folder / "episodes" / f"episode-{number:06d}.npz") as partial:
                    np.savez_compressed(partial, **episode)
                number += 1
                step += episode["steps"]


# ---- The trainer: it opens an environment only for its spaces and the final score. ----


class Inbox:
    """Hands out each episode file once. Its names are checkpointed with the replay buffer that holds their steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.taken: set[str] = set()

    def waiting(self) -> list[Path]:
        return [path for path in episode_files(self.folder) if path.name not in self.taken]

    def state_dict(self) -> dict[str, Any]:
        return {"taken": sorted(self.taken)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.taken = set(saved["taken"])


def read_episode(agent: dreamer.Dreamer, path: Path) -> tuple[list[dreamer.Tensors], int]:
    """The file's rows for the replay buffer, and its step count. Raises if it is damaged or does not fit the agent."""
    with np.load(path) as file:
        episode = dict(file)
    space = agent.observation_space
    decisions = len(episode["action"])

    shapes = {name: (decisions + 1, *entry.shape) for name, entry in common.by_name(space).items()}
    for name, shape in (shapes | {"reward": (decisions,)}).items():
        if episode[name].shape != shape:
            raise ValueError(f"{name} has shape {episode[name].shape}, not {shape}")
    for name, array in episode.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")

    def obs(t: int) -> Any:
        if isinstance(space, gym.spaces.Dict):
            return {key: episode[f"observation.{key}"][t] for key in space}
        return episode["observation"][t]

    rows = [dreamer.make_row(agent, obs(0))]
    actions = torch.tensor(episode["action"].reshape(decisions, agent.actions.env_size)).float()
    for t, (action, reward) in enumerate(zip(actions, episode["reward"], strict=True), start=1):
        terminal = t == decisions and bool(episode["terminated"])
        rows.append(dreamer.make_row(agent, obs(t), action, float(reward), terminal))
    return rows, int(episode["steps"])


def export(agent: dreamer.Dreamer, folder: Path, step: int) -> None:
    """The policy works in the agent's spaces, since the robot's `env` converts to and from the hardware's."""
    policy = dreamer.Policy(agent)
    common.export(policy, agent.observation_space, folder, step, action_repeat=agent.args.action_repeat, **policy.facts)


def publish(agent: dreamer.Dreamer, run: common.Run) -> None:
    for name in POLICY_FILES:
        run.file(name)  # lists it as the run's, so that --overwrite sets it aside
    export(agent, run.dir, run.step)


def trainer(args: dreamer.Args, folder: Path) -> None:
    with common.Run(args, budget=args.total_timesteps, files=POLICY_FILES) as run:
        with common.make_env(args) as env:
            agent = run.build(dreamer.Dreamer, env.observation_space, env.action_space, args)
            replay = dreamer.make_replay(agent, args)
            carried = dreamer.nothing_carried(agent, args)
            inbox = Inbox(folder)
            run.initialise(agent, args.init, statistics=dreamer.Moments)
            run.start(env, agent, replay, inbox=inbox, carried=carried, **agent.optimizers)

        published = False
        while run.step < args.total_timesteps:
            waiting = inbox.waiting()
            if not waiting:
                if not published:
                    publish(agent, run)
                published = True
                run.checkpoint()
                time.sleep(POLL_SECONDS)
                continue

            path = waiting[0]
            published = False
            inbox.taken.add(path.name)
            try:
                rows, steps = read_episode(agent, path)
            except Exception as error:  # a damaged archive can raise almost anything
                print(f"Skipped {path}: {error!r}", file=sys.stderr)
                continue

            for row in rows:
                replay.add(row)
                agent.model.track(row)
            run.step += steps
            dreamer.update_from_replay(agent, replay, carried, run, since=run.step - steps)
            run.log({"charts/episodic_return": sum(float(row["reward"]) for row in rows)})
            run.checkpoint()

        dreamer.say_if_untrained(agent, run)
        publish(agent, run)
        if not run.result:
            run.finish(common.evaluate(dreamer.make_player(agent), args))
        run.report()


if __name__ == "__main__":
    roles = {"robot": robot, "trainer": trainer}
    common.require(sys.argv[1:2] and sys.argv[1] in roles, __doc__)
    argv = ["--run-dir", "runs/robot", *sys.argv[2:]]  # the user's own --run-dir comes later, and wins
    args = common.parse_args(dreamer.Args, argv, paper=dreamer.PAPER)
    common.require(not args.evaluate, "Score the trainer's checkpoints with dreamer.py --evaluate.")
    assert args.run_dir is not None
    roles[sys.argv[1]](replace(args, export=True), args.run_dir)
