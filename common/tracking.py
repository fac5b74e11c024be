"""Logging to Weights & Biases, for --track."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from .errors import say
from .flags import RunArgs, plain, script_of

PATIENCE = 60  # seconds to wait for W&B, at the start and at the end


class Tracker:
    """One W&B run. A failure is reported once and ends the tracking, never the training."""

    def __init__(self, args: RunArgs, folder: Path, identity: str) -> None:
        self.run: Any = None
        self.working, script = True, script_of(args).stem
        with self.forgiving():
            import wandb

            self.run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity or None,
                id=identity,
                resume="allow",
                name=f"{args.env or 'data'}__{script}__{args.seed}",
                dir=os.environ.get("WANDB_DIR", folder),
                reinit="create_new",  # a program may have a run of its own open
                settings=wandb.Settings(console="off", init_timeout=PATIENCE, finish_timeout=PATIENCE),
            )
            self.run.config.update(plain(args) | {"script": script}, allow_val_change=True)
            self.run.define_metric("*", step_metric="global_step")

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.working:
                say(f"Weights & Biases failed, so the run goes on without it: {error!s:.300}")
            self.working = False

    def send(self, rows: Iterable[tuple[int, float, str, float]]) -> None:
        with self.forgiving():
            for step, together in groupby(rows if self.working else (), key=lambda row: row[0]):
                self.run.log({tag: value for _, _, tag, value in together} | {"global_step": step})

    def conclude(self, result: dict[str, float], video: Path | None) -> None:
        with self.forgiving():
            import wandb

            self.run.summary.update(result)
            if video:
                self.run.log({"video": wandb.Video(str(video), format="mp4"), "global_step": result["steps"]})

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_type: Any, *_: object) -> None:
        with self.forgiving():
            self.run.finish(exit_code=int(error_type is not None))
