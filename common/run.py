"""A run's life: starting it, checkpointing it, resuming it exactly, and finishing it."""

import errno
import json
import math
import platform
import re
import signal
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from . import run_dir, signals
from .checkpoints import load_weights, networks_of, read_checkpoint
from .errors import UserError, require, require_extra, say
from .files import cannot_write, save, write_json
from .fine_tuning import take_weights
from .flags import SCORING, RunArgs, as_flags, flag, plain, script_of, settings
from .logger import Logger
from .machine import pick_device, require_room
from .migrations import FORMAT
from .randomness import globals_kept
from .replay_files import Chunk, Ring, load_rows, remove_other_chunks, save_new_rows
from .sources import digest_of
from .speed import keep_freed_memory
from .tracking import Tracker

Agent = TypeVar("Agent", bound=nn.Module)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class World(Protocol):
    """What a run needs of its environment, or of several."""

    notices: list[str]  # to print before training

    @property
    def modules(self) -> list[Path]: ...  # its source files
    def can_evaluate(self) -> bool: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class Stepped(Protocol):
    def ended_episodes(self) -> list[tuple[int, dict[str, float]]]: ...  # each one's last step, and its metrics


class Run:
    """Holds what a script's loop hands it. The script advances `step` and says when it is safe to save."""

    def __init__(self, args: RunArgs, budget: int, files: Sequence[str] = (), keep_best: bool = True) -> None:
        """`files` are glob patterns of what the script itself will write in the run's directory.

        Without `keep_best`, evaluation returns do not choose a best.pt.
        """
        self.args = args
        self.budget = budget
        self.head_start = 0  # steps of the budget that come before those of --total-timesteps
        self.files = files
        self.keep_best = keep_best
        self.script = script_of(args).stem
        self.device = pick_device(args.device)
        if args.track:
            require_extra("--track", "track", "wandb")
        torch.set_num_threads(args.threads)
        if self.device.type == "cuda":
            torch.cuda.init()  # until then torch keeps the last seed for it, which `own_random_state` could not undo
        torch.manual_seed(args.seed)

        # A checkpoint holds these.
        self.step = 0
        self.logged_rows = 0
        self.best = -math.inf
        self.last_due: dict[str, int] = {}
        self.chunks: list[Chunk] = []
        self.result: dict[str, float] = {}
        self.recording: dict[str, Any] = {}  # plain values that describe the script's data, so that it can do without
        self.tracking = {"id": uuid.uuid4().hex[:12], "rows": 0}  # the W&B run, and the rows that it is known to have

        self.started = self.saved_at = time.monotonic()
        self.sources: list[Path] = []
        self.notices: list[str] = []
        self.just_scored = False  # whether this command trained a policy to its end, and has its return
        self.tracker: Tracker | None = None
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        try:
            self.cleanup.__exit__(error_type, error, traceback)
        except OSError as late:  # closing the log on a full disk
            error = error or late
            if late.errno not in NO_ROOM:
                raise
        if isinstance(error, OSError) and error.errno in NO_ROOM and hasattr(self, "dir"):
            raise cannot_write(error.filename or self.dir, error) from None
        if isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error)):
            raise UserError("Torch ran out of memory. Lower the sizes of the networks, batches or replay.") from None
        if error_type is KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    # ---- Before the loop ----

    def choose(self, defaults: Mapping[str, Any]) -> None:
        """Set, in the run's Args, those of these defaults from the task that no flag, preset or stored run decides."""
        chosen = {name: value for name, value in defaults.items() if self.args.is_undecided(name)}
        vars(self.args).update(chosen, undecided=())
        self.budget = chosen.get("total_timesteps", self.budget)
        if chosen:
            self.notices.append(f"From the task: {as_flags(chosen)}")

    def build(self, agent_class: Callable[..., Agent], *inputs: Any) -> Agent:
        """`agent_class(*inputs, device)`, once it is known to fit in memory."""
        trained_on_cpu = self.device.type == "cpu" and not self.args.evaluate
        require_room(lambda: agent_class(*inputs, torch.device("meta")), trained_on_cpu)
        return agent_class(*inputs, self.device)

    def load(self, agent: nn.Module, path: Path) -> None:
        """For --evaluate: take the weights alone. A video or export will go beside them."""
        saved = load_weights(agent, Path(path))
        self.step = saved["step"]
        self.trained_seconds = saved["seconds"]
        self.recording = self.recording or saved.get("recording", {})
        self.dir = Path(self.args.run_dir or Path(path).parent)
        require(not self.dir.is_file(), f"--run-dir {self.dir} is a file. Name a folder.")
        self.check_outputs()

    def initialise(
        self, agent: nn.Module, path: Path | None, statistics: Any = (), keep: Iterable[Tensor] = ()
    ) -> None:
        """For --init, before `start`: take the weights of another run that fit, as `take_weights` says."""
        if path:
            self.notices.append(take_weights(agent, path.expanduser(), statistics, keep))
            self.sources.append(path)

    def start(
        self, env: World, agent: nn.Module, replay: Ring | None = None, sources: Iterable[Path] = (), /, **parts: Any
    ) -> None:
        """Resume the run if there is one. A checkpoint holds the agent, the replay buffer and each part's state_dict().

        A part may be a list. `sources` are input files: their bytes decide the default directory, and must not change.
        """
        args = self.args
        self.env = env
        self.agent = agent
        self.replay = replay
        self.parts = parts | {"env": env}
        self.cleanup.enter_context(globals_kept())  # every reset seeds them
        keep_freed_memory()

        paths = [Path(source).expanduser() for source in (*sources, *self.sources)]
        self.sources = list(filter(Path.is_file, paths))
        self.inputs = {str(path): digest_of(path) for path in self.sources if path.suffix != ".py"}  # code may change
        self.dir = Path(args.run_dir or run_dir.default_dir(args, [*env.modules, *self.sources]))
        self.cleanup.enter_context(run_dir.locked(self.dir))
        run_dir.remove_partial_files(self.dir)

        if (self.dir / "last.pt").exists() and not args.overwrite:
            self.resume()
        else:
            self.begin()
        for notice in env.notices:
            say(notice)
        self.open_logs()

        pause = 0.2 if sys.stderr.isatty() else 10
        self.bar = tqdm(total=self.budget, initial=self.step, unit="step", mininterval=pause, disable=bool(self.result))
        self.cleanup.callback(self.bar.close)
        self.cleanup.enter_context(signals.deferred())

    def begin(self) -> None:
        args = self.args
        patterns = ["best.pt", "result.json", "curve.png", *self.files, *self.outputs()]
        if args.keep_every:
            patterns.append("step-*[0-9].pt")
        run_dir.clear(self.dir, patterns, args.overwrite, self.sources)
        self.check_outputs()
        self.save()

        say(f"Starting from step 0 in {self.dir}")
        for notice in self.notices:
            say(notice)
        if not args.run_dir:
            for twin in run_dir.unfinished_twins(self.dir, args):
                problem = "An unfinished run has these flags, and other code, data or defaults."
                say(f"{problem} If the data are the same, --run-dir {twin} resumes it.")

    def resume(self) -> None:
        path = self.dir / "last.pt"
        saved = read_checkpoint(path, self.script)
        require("parts" in saved, f"{path} holds weights only, so it cannot be resumed. Use --evaluate.")
        self.require_unchanged(saved)
        self.check_outputs()
        load_weights(self.agent, path)

        self.step = saved["step"]
        self.logged_rows = saved["logged_rows"]
        self.best = saved["best"]
        self.last_due = saved["last_due"]
        self.chunks = saved["chunks"]
        self.result = saved["result"] if self.step >= self.budget else {}
        self.tracking = saved["tracking"]
        self.started -= saved["seconds"]

        if self.result:
            say(f"Already finished at step {self.step} in {self.dir}. Raise the budget to go on, or --evaluate.")
        else:
            say(f"Continuing from step {self.step} in {self.dir}")
            self.restore_parts(saved)
        self.explain_differences(saved["args"])

    def require_unchanged(self, saved: dict[str, Any]) -> None:
        remedy = "choose another --run-dir, or discard that run with --overwrite."
        then = saved["args"]
        now = plain(self.args)
        stored = settings(then)
        given = settings(now)
        changed = [name for name in given if name in stored and stored[name] != given[name]]
        if not self.args.run_dir:  # its hash vouches for the settings; a larger budget gets its own prefill
            changed = []
        if now.get("preset") not in (None, then.get("preset")):
            changed.append("preset")
        conflicts = ", ".join(f"{flag(name)} {then.get(name)} (now {now[name]})" for name in changed)
        require(not changed, f"{self.dir} was started with {conflicts}.\nLeave those flags out, {remedy}")

        began_with = Counter(saved["inputs"].values())
        if began_with and began_with != Counter(self.inputs.values()):
            name = next((name for name, digest in self.inputs.items() if digest not in began_with), "An input file")
            raise UserError(f"{name} has changed since this run began.\nRestore it, {remedy}")

    def restore_parts(self, saved: dict[str, Any]) -> None:
        if self.replay is not None:
            load_rows(self.replay, self.chunks, self.dir)
        for name, part in self.parts.items():
            if type(part) is list:
                for each, state in zip(part, saved["parts"][name], strict=True):
                    each.load_state_dict(state)
            else:
                part.load_state_dict(saved["parts"][name])
        torch.set_rng_state(saved["random"]["cpu"])
        if self.device.type != "cpu" and self.device.type in saved["random"]:
            torch.get_device_module(self.device).set_rng_state(saved["random"][self.device.type], self.device)

    def explain_differences(self, then: dict[str, Any]) -> None:
        """Between what this command asks for and what the run has done already."""
        now = plain(self.args)
        if self.step > self.budget and then.get("total_timesteps") != now.get("total_timesteps"):
            say(f"It is past the budget of {self.budget}: the result is that of step {self.step}.")
            vars(self.args)["total_timesteps"] = self.step - self.head_start  # under which a report files it

        asked = ", ".join(f"{flag(name)} {then[name]} (now {now[name]})" for name in SCORING if then[name] != now[name])
        if self.result and asked:
            say(f"The result is the stored one, scored with {asked}. --evaluate {self.dir / 'last.pt'} scores anew.")

    def open_logs(self) -> None:
        if self.args.track:
            self.tracker = self.cleanup.enter_context(Tracker(self.args, self.file("tracked.json"), self.tracking))
        self.logger = Logger(self.dir, self.logged_rows, self.tracker.rows if self.tracker else None)
        self.cleanup.callback(self.logger.close)
        self.send_rows()

        if self.result and (self.dir / "result.json").exists():
            return  # args.json describes that result
        (self.dir / "result.json").unlink(missing_ok=True)
        flags = read_checkpoint(self.dir / "last.pt")["args"] if self.result else plain(self.args)
        versions = {name: version(name) for name in ("torch", "numpy", "gymnasium", "tyro")}
        versions["python"] = platform.python_version()
        write_json(flags | {"format": FORMAT, "script": self.script, "versions": versions}, self.dir / "args.json")

    # ---- The run's files ----

    def outputs(self) -> list[str]:
        """The files that --video, --export and --onnx ask for. An earlier policy.onnx must match the new export."""
        names = ["video.mp4"] if self.args.video else []
        if self.args.export:
            names += ["policy.pt2", "policy.json"]
        refreshes = self.args.export and not self.args.overwrite and "policy.onnx" in run_dir.own_files(self.dir)
        if self.args.onnx or refreshes:
            names.append("policy.onnx")
        return names

    def check_outputs(self) -> None:
        names = self.outputs()
        onnx = self.dir / "policy.onnx"
        run_dir.check_outputs(self.dir, names, self.sources)
        if "policy.onnx" in names:
            require_extra(f"Writing {onnx}", "onnx", "onnx", "onnxscript")
        elif self.args.export and self.args.evaluate and not run_dir.own_files(self.dir):  # whose it is, is not known
            require(not onnx.exists(), f"{onnx} would not match the new export. Move it first, or add --onnx.")

    def file(self, name: str) -> Path:
        """The path of a file that is about to be written, which from now on counts as the run's."""
        if name not in run_dir.listed(self.dir) and run_dir.own_files(self.dir):  # --evaluate may write elsewhere
            run_dir.add_to_list(self.dir, [name])
        return self.dir / name

    def weights(self) -> dict[str, Any]:
        origin = {"format": FORMAT, "script": self.script, "args": plain(self.args), "recording": self.recording}
        return origin | {"step": self.step, "seconds": self.seconds, "networks": networks_of(self.agent)}

    def keep(self, name: str) -> None:
        """A copy of the weights and settings."""
        save(self.weights(), self.file(name))

    def save(self) -> None:
        if self.replay is not None:
            self.chunks = save_new_rows(self.replay, self.chunks, self.dir)
        random = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            random[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        parts = {
            name: [each.state_dict() for each in part] if type(part) is list else part.state_dict()
            for name, part in self.parts.items()
        }
        names = ("best", "last_due", "chunks", "logged_rows", "result", "inputs", "tracking")
        progress = {name: vars(self)[name] for name in names}
        save(self.weights() | progress | {"parts": parts, "random": random}, self.dir / "last.pt")

        remove_other_chunks(self.chunks, self.dir)
        self.send_rows()
        self.saved_at = time.monotonic()

    def send_rows(self) -> None:
        """W&B cannot take a row back, so it gets only those that a checkpoint holds."""
        if self.tracker and self.logger.unsent:
            self.tracker.send(self.logger.unsent)
            self.logger.unsent.clear()

    # ---- In the loop ----

    def checkpoint(self) -> None:
        """Call where the run could be resumed. Saves if it is time to, and exits if a signal asked."""
        self.bar.update(self.step - self.bar.n)
        if self.due("keep", self.args.keep_every):
            self.keep(f"step-{self.step}.pt")
        stopping = signals.received
        if stopping or self.step >= self.budget or time.monotonic() - self.saved_at >= self.args.checkpoint_every:
            self.logger.flush()
            self.save()
        if stopping:
            command = "The same command, without --overwrite," if self.args.overwrite else "The same command"
            say(f"Stopped and saved at step {self.step}. {command} continues the run.")
            sys.exit(128 + stopping)

    def due(self, name: str, every: int) -> bool:
        """True once for each multiple of `every` that the step has passed; never if `every` is 0."""
        if every == 0 or self.step // every <= self.last_due.get(name, 0) // every:
            return False
        self.last_due[name] = self.step
        return True

    def evaluation_due(self) -> bool:
        """Every --eval-every steps, as soon as the environment allows. If one fell due, after the last update too."""
        if 0 < self.args.eval_every <= self.step and self.step >= self.budget:
            return self.last_due.get("evaluation") != self.step
        return self.env.can_evaluate() and self.due("evaluation", self.args.eval_every)

    def log(self, values: Mapping[str, float | Tensor]) -> None:
        if self.due("speed", self.args.log_every):
            values = {**values, "charts/SPS": self.step / self.seconds}
        for tag, value in values.items():
            self.logger.write(self.step, self.seconds, tag, float(value))
        self.logged_rows = self.logger.rows

    def log_episodes(self, envs: Stepped) -> None:
        """Log each episode that has just ended, at the number of its last step, so that no two share one."""
        for step, metrics in envs.ended_episodes():
            for tag, value in metrics.items():
                self.logger.write(step, self.seconds, tag, float(value))
        if self.logger.rows > self.logged_rows:
            self.log({})

    def log_evaluation(self, scores: dict[str, float], also: Sequence[str] = ()) -> None:
        """Log and print the scores of `validate`, and keep the policy if its return is the best so far."""
        self.log_scores(scores, also)
        say(f"Step {self.step}: evaluation {self.describe(scores, also)}")
        self.keep_if_best(scores["return_mean"])

    def keep_if_best(self, score: float) -> None:
        if self.keep_best and score > self.best:
            self.best = score
            self.keep("best.pt")

    def shown(self, scores: dict[str, float], also: Sequence[str]) -> dict[str, float]:
        """Beside the return: the scores named in `also`, the rates of success and intervention, and --log-info's."""
        names = (*also, "success_rate", "intervention_rate", *self.args.log_info)
        return {name: scores[name] for name in names if name in scores}

    def log_scores(self, scores: dict[str, float], also: Sequence[str]) -> None:
        self.last_due["evaluation"] = self.step
        values = {"return": scores["return_mean"]} | self.shown(scores, also)
        self.log({f"eval/{name}": value for name, value in values.items()})

    def describe(self, scores: dict[str, float], also: Sequence[str]) -> str:
        others = "".join(f", {name} {value:.2f}" for name, value in self.shown(scores, also).items())
        return f"return {scores['return_mean']:.1f} ± {scores['return_std']:.1f}{others}"

    # ---- After the loop ----

    def finish(self, scores: dict[str, float], also: Sequence[str] = ()) -> None:
        """Record the final evaluation, unless the run had finished before. Nothing is chosen on it."""
        if self.result:
            return
        seconds = self.trained_seconds if self.args.evaluate else self.seconds
        self.result = scores | {"steps": self.step, "seconds": round(seconds, 1)}
        if self.args.evaluate:
            return

        self.bar.close()
        if "return_mean" in scores:
            self.just_scored = True
            say(f"Final evaluation: {self.describe(scores, also)}")
            if self.last_due.get("evaluation") != self.step:
                self.log_scores(scores, also)
            if self.keep_best and self.best == -math.inf:  # the only candidate
                self.keep("best.pt")
        self.logger.flush()
        self.save()

    def report(self, plot: str = "") -> dict[str, float]:
        """Write the result, and the curve of the returns or the tag `plot`. The result is stdout's last line."""
        if not self.args.evaluate:
            write_json(self.result, self.file("result.json"))
            self.logger.draw_curve(self.file("curve.png"), f"{self.script} on {self.args.env or 'data alone'}", plot)
            say(f"Curve: {self.dir / 'curve.png'}")
        if self.tracker:
            self.tracker.conclude(self.result, self.dir / "video.mp4" if self.args.video else None)
        print(json.dumps(self.result), flush=True)
        return self.result
