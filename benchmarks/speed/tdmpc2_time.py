"""Time TD-MPC2 on one thread of an idle machine, and write benchmarks/results/tdmpc2-time.csv.

python benchmarks/speed/tdmpc2_time.py              # milliseconds per decision and per update
python benchmarks/speed/tdmpc2_time.py --profile    # prints where the default planner's time goes
"""

import shlex
import sys
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from run import RESULTS, ROOT, write_rows
from update_time import seconds

import common
import tdmpc2

Work = Callable[[], torch.Tensor]


def ready(flags: str) -> dict[str, Work]:
    """The things to time, with new weights and a replay buffer of noise."""
    args = common.parse_args(tdmpc2.Args, shlex.split(flags), **tdmpc2.PRESETS)
    with common.make_env(args) as env:
        agent = tdmpc2.TDMPC2(env, args)
    replay = tdmpc2.Replay(agent.model, args)
    for t in range(100):
        row = {name: torch.randn(replay.columns[name].shape[1:]) for name in ("vector", "action", "reward")}
        row |= {"terminal": torch.tensor(False), "ended": torch.tensor(False), "t": torch.tensor(t)}
        replay.add(row)
        agent.model.track(row)

    def deciding(envs: int, mpc: bool) -> Work:
        policy = tdmpc2.Policy(agent)
        policy.args = replace(args, mpc=mpc)
        rows, state = {"vector": replay.columns["vector"][:envs]}, torch.zeros(envs, sum(policy.sizes))
        return lambda: policy.act(rows, state, explore=True)[0]

    return {
        "decision_ms": deciding(1, mpc=True),
        "eight_decisions_ms": deciding(8, mpc=True),
        "no_mpc_decision_ms": deciding(1, mpc=False),
        "update_ms": lambda: agent.update(replay.sample(args.batch_size))["losses/model"],
    }


def milliseconds(work: Work) -> float:
    """The median over about a second, after one call to warm up."""
    repeats = int(1 / seconds(work, 1))
    return round(1e3 * seconds(work, max(repeats, 2)), 2)


def main(profile: bool = False) -> None:
    torch.set_num_threads(1)
    if profile:
        decide = ready("")["decision_ms"]
        decide()
        with torch.profiler.profile() as profiler:
            seconds(decide, 20)
        return print(profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=12))

    walker = tomllib.loads((ROOT / "benchmarks" / "tdmpc2.toml").read_text())["walker-walk"]["flags"]
    sizes = {"default": "", "walker-walk": walker, "1M": "--preset 1M", "5M": "--preset 5M"}
    rows = [{"size": size} | {name: milliseconds(work) for name, work in ready(sizes[size]).items()} for size in sizes]
    write_rows(rows, RESULTS / "tdmpc2-time.csv")


if __name__ == "__main__":
    tyro.cli(main)
