"""Logging to Weights & Biases, for --track."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from .errors import say
from .files import write_json
from .flags import RunArgs, plain, script_of
from .logger import Row

PATIENCE = 60  # seconds to wait for W&B, at the start and at the end


class Tracker:
    """One W&B run. A failure is reported once and ends the tracking, never the training.

    W&B's own step is the number of a row in metrics.csv. The file `receipt` says how many rows it had when it last
    closed in good order: a kill loses what it has not yet written, so later rows are sent again unless it has them.
    """

    def __init__(self, args: RunArgs, receipt: Path, tracking: dict[str, Any]) -> None:
        self.receipt = receipt
        self.run: Any = None
        self.working = True
        self.rows = tracking["rows"]
        script = script_of(args).stem
        with self.forgiving():
            import wandb

            self.run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity or None,
                id=tracking["id"],
                resume="allow",
                name=f"{args.env or 'data'}__{script}__{args.seed}",
                dir=os.environ.get("WANDB_DIR", receipt.parent),
                reinit="create_new",  # a program may have a run of its own open
                settings=wandb.Settings(console="off", init_timeout=PATIENCE, finish_timeout=PATIENCE),
            )
            self.run.config.update(plain(args) | {"script": script}, allow_val_change=True)
            self.run.define_metric("*", step_metric="global_step")
            received = json.loads(receipt.read_bytes())["rows"] if receipt.exists() else 0
            self.rows = max(self.rows, received, self.run.step)

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.working:
                say(f"Weights & Biases failed, so the run goes on without it: {error!s:.300}")
            self.working = False

    def send(self, rows: list[Row]) -> None:
        """The rows that follow those sent so far."""
        if not self.working:
            return
        with self.forgiving():
            for step, group in groupby(rows, key=lambda row: row[0]):
                together = list(group)
                self.rows += len(together)
                values = {tag: value for _, _, tag, value in together}
                self.run.log(values | {"global_step": step}, step=self.rows - 1, commit=True)

    def conclude(self, result: dict[str, float], video: Path | None) -> None:
        with self.forgiving():
            import wandb

            self.run.summary.update(result)
            if video:
                self.run.summary["video"] = wandb.Video(str(video), format="mp4")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: object) -> None:
        with self.forgiving():
            self.run.finish(exit_code=int(error_type is not None))
        if self.working:
            write_json({"rows": self.rows}, self.receipt)
