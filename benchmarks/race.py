"""Race a script against another library to -250 on Pendulum, and write benchmarks/results/race-SCRIPT.csv.

    python -m venv /tmp/imitation && /tmp/imitation/bin/pip install torch==2.13.0 imitation==1.0.1
    python benchmarks/race.py gail /tmp/imitation/bin/python --limit 90
    python -m venv /tmp/sb3 && /tmp/sb3/bin/pip install torch==2.13.0 sb3-contrib==2.9.2
    python benchmarks/race.py sac_rnn /tmp/sb3/bin/python --limit 240

The clock runs from building the agent to the first evaluation at the goal, and stops during evaluations. The entries
take turns, on one thread. Run it on an idle machine.
"""

import importlib
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import peers
import tyro
from run import RESULTS, write_rows

RACES: dict[str, tuple[dict[str, Any], list[str]]] = {
    "gail": ({"demos": peers.DEMOS, "eval_every": 4096}, ["imitation", "imitation-like-ours"]),
    "sac_rnn": ({"eval_every": 1000}, ["recurrent-ppo"]),
}


def ours(name: str, seed: int, limit: float, **settings: Any) -> dict[str, Any]:
    script, folder = importlib.import_module(name), Path("runs/benchmarks/race", name)
    args = script.Args(**settings, seed=seed, run_dir=folder, overwrite=True, device="cpu")
    clock, evaluate, scores = peers.Clock(limit), script.evaluate, {}

    def timed(*arguments: Any) -> dict[str, float]:
        def score() -> float:
            scores.update(evaluate(*arguments))
            return scores["return_mean"]

        clock.check(clock.row.get("steps", 0) + args.eval_every, score)
        return scores

    with patch.object(script, "evaluate", timed), suppress(peers.Finished):
        script.train(args)
    return clock.row


def main(script: Literal["gail", "sac_rnn"], python: Path, /, limit: float = 300) -> None:
    """Race on seeds 1 to 3.

    Args:
        script: ours
        python: of the peer's virtual environment
        limit: seconds of training after which an entry gives up
    """
    rows = []
    for seed in (1, 2, 3):
        rows.append({"entry": script, "seed": seed} | ours(script, seed, limit, **RACES[script][0]))
        for entry in RACES[script][1]:
            output = subprocess.check_output([python, peers.__file__, entry, str(seed), str(limit)], text=True)
            rows.append({"entry": entry, "seed": seed} | json.loads(output.splitlines()[-1]))
        write_rows(rows, RESULTS / f"race-{script}.csv")


if __name__ == "__main__":
    tyro.cli(main)
