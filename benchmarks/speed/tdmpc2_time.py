"""Time TD-MPC2 on one thread of an idle machine, and write benchmarks/results/tdmpc2-time.csv.

python benchmarks/speed/tdmpc2_time.py              # milliseconds per decision and per update
python benchmarks/speed/tdmpc2_time.py --profile    # prints where the default planner's time goes
"""

import shlex
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro

import common
import tdmpc2
from benchmarks.shared import RESULTS, tasks_of, write_table
from benchmarks.speed.update_time import Work, seconds


def noise_replay(agent: tdmpc2.TDMPC2) -> tdmpc2.Replay:
    """One unfinished episode of random numbers."""
    replay = tdmpc2.Replay(agent.model, agent.args)
    for t in range(100):
        row = {name: torch.randn(replay.columns[name].shape[1:]) for name in ("vector", "action", "reward")}
        row |= {"terminal": torch.tensor(False), "ended": torch.tensor(False), "t": torch.tensor(t)}
        replay.add(row)
        agent.model.track(row)
    return replay


def work_to_time(flags: str) -> dict[str, Work]:
    """Decisions and an update with new weights, by their columns in the table."""
    args = common.parse_args(tdmpc2.Args, shlex.split(flags), **tdmpc2.PRESETS)
    with common.make_env(args) as env:
        agent = tdmpc2.TDMPC2(env.observation_space, env.action_space, args, time_limit=tdmpc2.time_limit_of(env))
    replay = noise_replay(agent)

    def deciding(envs: int, mpc: bool) -> Work:
        policy = tdmpc2.Policy(agent)
        policy.args = replace(args, mpc=mpc)
        rows = {"vector": replay.columns["vector"][:envs]}
        state = torch.zeros(envs, sum(policy.sizes))
        return lambda: policy.act(rows, state, explore=True)[0]

    def update() -> torch.Tensor:
        return agent.update(replay.sample(args.batch_size))["losses/model"]

    return {
        "decision_ms": deciding(1, mpc=True),
        "eight_decisions_ms": deciding(8, mpc=True),
        "no_mpc_decision_ms": deciding(1, mpc=False),
        "update_ms": update,
    }


def milliseconds(work: Work) -> float:
    """The median over about a second, after one call to warm up."""
    repeats = max(2, int(1 / seconds(work, 1)))
    return round(1e3 * seconds(work, repeats), 2)


def print_profile() -> None:
    decide = work_to_time("")["decision_ms"]
    decide()
    with torch.profiler.profile() as profiler:
        seconds(decide, 20)
    print(profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=12))


def main(profile: bool = False) -> None:
    torch.set_num_threads(1)
    if profile:
        print_profile()
        return

    walker = tasks_of("tdmpc2")["walker-walk"]["flags"]
    sizes = {"default": "", "walker-walk": walker, "1M": "--preset 1M", "5M": "--preset 5M"}
    rows = []
    for size, flags in sizes.items():
        times = {column: milliseconds(work) for column, work in work_to_time(flags).items()}
        rows.append({"size": size, **times})
        print(rows[-1], flush=True)
    write_table(rows, RESULTS / "tdmpc2-time.csv")


if __name__ == "__main__":
    tyro.cli(main)
