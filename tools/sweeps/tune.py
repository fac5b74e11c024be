"""Tune a script's hyperparameters with Optuna, on Dask. Flags after -- go to every run.

  folio-rl tune gail --search actor-lr=1e-5:1e-2:log --search epochs=1:20 -- --algo rl --env CartPole-v1

Trials that fall behind are pruned. The best settings and the starting ones are then trained on fresh seeds, and those
are the scores that it prints. Rerun the command to resume the search, or with more --trials to extend it.
"""

import argparse
import shlex
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from ..cli import parser_for, script_or_file
from ..loader import load
from ..reports import tables
from ..reports.estimates import estimate
from . import cluster, study, sweep
from .grid import MOST_RUNS
from .job import Job
from .search import Plan, Search, best_trial, state_of
from .search_space import FORMS, Space

SLURM_WORKERS = 4  # by default. With every trial at once, none could learn from another
NOT_IN_A_SEARCH = {
    "seed": "A search takes its seeds from --seeds and --final-seeds, before the --.",
    "run_dir": "A search keeps its runs in the folder that --study names, before the --.",
    "overwrite": "To start a search afresh, delete its folder or name another in --study.",
    "evaluate": "A search trains, and does not score checkpoints.",
    "render": "A search's runs have no display.",
}


def read_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = parser_for("tune", __doc__)
    seeds: dict[str, Any] = {"type": int, "nargs": "+", "metavar": "N"}
    parser.add_argument("script", type=script_or_file, help="a name, or the file of your copy")
    parser.add_argument("--search", action="append", required=True, metavar="RANGE", help=f"{FORMS}; repeat it")
    parser.add_argument("--trials", type=int, default=20, help="20 by default; failed ones do not count")
    parser.add_argument("--seeds", default=[101], help="a trial's score is its mean on these; 101 by default", **seeds)
    parser.add_argument("--final-seeds", default=[1, 2, 3, 4, 5], help="the fresh seeds; 1 to 5 by default", **seeds)
    parser.add_argument("--score", default="return_mean", help="a key of result.json; return_mean by default")
    parser.add_argument("--minimize", action="store_true", help="a lower score is better")
    parser.add_argument("--no-prune", action="store_true", help="run every trial to its end")
    parser.add_argument("--no-baseline", action="store_true", help="do not train the starting settings at the end")
    parser.add_argument("--study", type=Path, metavar="DIR", help="its folder; runs/tune/SCRIPT/ENV-HASH by default")
    options, flags = sweep.split_options(parser, argv)

    for flag in flags:
        if flag.startswith("--") and (reason := NOT_IN_A_SEARCH.get(flag[2:].partition("=")[0].replace("-", "_"))):
            sys.exit(f"{reason} Leave out {flag}.")
    options.seeds = list(dict.fromkeys(options.seeds))
    options.final_seeds = list(dict.fromkeys(options.final_seeds))
    if both := set(options.seeds) & set(options.final_seeds):
        sys.exit(f"Seed {min(both)} is in --seeds and in --final-seeds, whose seeds must be fresh. Change either.")
    if min(options.seeds + options.final_seeds) < 0:
        sys.exit("Seeds must be at least 0.")
    if not 1 <= options.trials * len(options.seeds) <= MOST_RUNS:
        sys.exit(f"--trials must be at least 1, and make at most {MOST_RUNS:,} runs.")
    return options, flags


def save(path: Path, text: str) -> None:
    with load("common").write_atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def trial_table(searched: optuna.Study, plan: Plan) -> tables.Rows:
    rows = [["trial", "state", *plan.space.ranges, f"search {plan.score}", "last evaluation step", "folder"]]
    for trial in searched.trials:
        if trial.params.keys() == plan.space.ranges.keys():
            state = state_of(trial)
            folder = plan.trial_folder(trial.params).relative_to(plan.folder)
            score = tables.numbers(trial.values, 10) if state == "complete" else [""]
            values = plan.space.texts(trial.params).values()
            rows.append([str(trial.number), state, *values, *score, str(trial.last_step or ""), folder.as_posix()])
    return rows


def final_jobs(best: optuna.trial.FrozenTrial, plan: Plan, options: argparse.Namespace) -> dict[str, list[Job]]:
    space = plan.space
    seeds = options.final_seeds
    folder = plan.folder / "final"
    start = {"start": plan.jobs("Starting settings", [], seeds, folder / "start")}
    if space.texts(best.params) == space.texts(space.at_start):
        print("No trial beat the starting settings.", file=sys.stderr)
        return start

    tuned = {"best": plan.jobs("Best settings", space.flags(best.params), seeds, folder / f"trial-{best.number}")}
    return tuned if options.no_baseline else tuned | start


def confirm(jobs: dict[str, list[Job]], plan: Plan, seeds: list[int], workers: cluster.Workers) -> str:
    """Train on the fresh seeds, and print the scores. Returns the message of a failure that spoils the result."""
    ended = sweep.run_all([job for group in jobs.values() for job in group], workers)
    summary = [["settings", "fresh seeds", f"{plan.score} IQM", "95% low", "95% high"]]
    by_seed = []
    problems = {}
    for name, group in jobs.items():
        scores = [plan.score_of(ended[job.label]) for job in group]
        by_seed += [[name, str(seed), cell] for seed, cell in zip(seeds, tables.numbers(scores, 10), strict=True)]
        if failed := [job.label for job in group if "error" in ended[job.label]]:  # the other seeds would flatter it
            problems[name] = f"Failed: {sweep.some(failed)}\n{ended[failed[0]]['error']}"
            summary.append([name, str(len(group)), "failed", "", ""])
        else:
            summary.append([name, str(len(group)), *tables.numbers(estimate(np.array(scores), 10_000), 4)])

    save(plan.folder / "final.csv", tables.comma_separated([["settings", "seed", plan.score], *by_seed]))
    print(tables.plain(summary))
    spoiling = problems.pop(next(iter(jobs)), "")
    for problem in problems.values():
        print(problem, file=sys.stderr)
    return spoiling


def search(searched: optuna.Study, plan: Plan, trials: int, workers: cluster.Workers) -> optuna.trial.FrozenTrial:
    try:
        Search(searched, plan, sweep.Pool(workers)).run(trials)
    finally:
        with suppress(load("common").UserError):  # on a full disk, the first error says more
            save(plan.folder / "trials.csv", tables.comma_separated(trial_table(searched, plan)))

    states = Counter(map(state_of, searched.trials))
    print(f"Trials: {', '.join(f'{count} {state}' for state, count in sorted(states.items()))}.", file=sys.stderr)
    if plan.prune and not any(len(trial.intermediate_values) > 1 for trial in searched.trials):
        print(f"None could be pruned, which needs {plan.tag} during training. See --eval-every.", file=sys.stderr)
    return best_trial(searched)


def main(argv: list[str]) -> None:
    options, flags = read_options(argv)
    space = Space(options.script, options.search, flags)
    threads = space.start.threads
    if options.dry_run:
        print(cluster.job_script(options, threads))
        return

    settings = study.identity(space, flags, options)
    folder = options.study or study.default_folder(settings)
    most_runs = max(options.trials * len(options.seeds), 2 * len(options.final_seeds))
    if options.slurm and not options.workers:
        options.workers = SLURM_WORKERS

    made: list[Job] = []
    make = sweep.job_maker(options.script)

    def new_job(label: str, run_flags: list[str]) -> Job:
        made.append(make(label, run_flags))
        return made[-1]

    plan = Plan(space, flags, options.seeds, options.score, not options.no_prune, folder, settings, new_job)
    with (
        study.opened(folder, settings) as searched,
        sweep.interruptible(made, lambda: "The same command resumes the search."),
        cluster.connect(options, most_runs, threads) as workers,
    ):
        print(f"{'Resuming' if searched.trials else 'Starting'} the search in {folder}", file=sys.stderr)
        best = search(searched, plan, options.trials, workers)
        line = shlex.join(space.flags(best.params))
        save(folder / "best.txt", f"{line}\n")
        problem = confirm(final_jobs(best, plan, options), plan, options.final_seeds, workers)

    print(f"Best, from trial {best.number} and kept in {folder / 'best.txt'}: {line}", flush=True)
    if problem:
        sys.exit(problem)
