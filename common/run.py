"""A run's life: starting it, checkpointing it, resuming it exactly, and finishing it."""

import errno
import json
import platform
import re
import shutil
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from tqdm import tqdm

from .envs import Envs
from .errors import UserError, require, require_extra, require_memory, say
from .files import FORMAT, cannot_write, load_weights, read_checkpoint, save
from .fine_tuning import take_weights
from .flags import SCORING, RunArgs, flag, plain, script_of, settings, stored_flags
from .logger import Logger
from .outputs import write_json, write_onnx
from .recorder import Recorder
from .replay_files import Chunk, Ring, chunk_path, load_rows, save_new_rows
from .run_dir import REPLACED, check_outputs, claim, default_dir, digest_of, run_files, unfinished_twins
from .tracking import Tracker

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_PARAMETERS, MAX_TENSORS = 2 * 10**9, 10_000  # of a run's networks


def pick_device(name: str, option: str = "--device") -> torch.device:
    present = ["cpu"] + ["mps"] * torch.backends.mps.is_available()
    if name != "cpu" and torch.cuda.is_available():  # with an outdated driver, devices are counted but not available
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name == "auto":
        name = "cuda" if "cuda" in present else "cpu"
    require(name in present, f"{option} {name} is not available here. Choose from: {', '.join(present)}.")
    return torch.device(name)


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Inside, torch draws from `seed`. Afterwards its generators are as they were."""
    kind = "mps" if torch.backends.mps.is_available() else "cuda"
    in_use = torch.get_device_module(kind).device_count() if kind == "mps" or torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(range(in_use), device_type=kind):
        torch.manual_seed(seed)
        yield


def numbered(parts: dict[str, Any]) -> dict[str, Any]:
    """A list of parts, one for each environment, is saved as NAME, NAME_1, NAME_2 and so on."""
    lists = {name: part if type(part) is list else [part] for name, part in parts.items()}
    return {f"{name}_{index}" if index else name: part for name in lists for index, part in enumerate(lists[name])}


class Run:
    """Holds what a script's loop hands it. The script advances `step` and says when it is safe to save."""

    def __init__(self, args: RunArgs, budget: int) -> None:
        self.args, self.budget, self.script = args, budget, script_of(args).stem
        self.device = pick_device(args.device)
        if args.track:
            require_extra("--track", "track", "wandb")
        if args.onnx:
            require_extra("--onnx", "onnx", "onnx", "onnxscript")
        torch.set_num_threads(args.threads)
        torch.manual_seed(args.seed)

        self.step = self.logged_rows = 0
        self.best = -float("inf")
        self.last_due: dict[str, int] = {}
        self.chunks: list[Chunk] = []
        self.result: dict[str, float] = {}
        self.started = self.saved_at = time.monotonic()
        self.tracker: Tracker | None = None
        self.tracking: dict[str, Any] = {}  # the W&B run's id, and how many rows of metrics it has
        self.stop_signal = 0
        self.caveats: list[str] = []  # about what the result is of, or work that is left behind
        self.cleanup, self.sizing = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        self.tensors = self.parameters = 0
        self.sizing.enter_context(register_module_parameter_registration_hook(self.count_parameter))
        self.cleanup.enter_context(self.sizing)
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
        if self.stop_signal and not error_type:  # it came during the final evaluation
            sys.exit(128 + self.stop_signal)

    def count_parameter(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        """Called before each is initialised, so that networks which cannot fit are refused before they fill memory."""
        self.tensors, self.parameters = self.tensors + 1, self.parameters + parameter.numel()
        remedy = "Lower the sizes and layers."
        problem = f"The networks pass the limit of {MAX_PARAMETERS:,} parameters in {MAX_TENSORS:,} tensors."
        require(self.tensors <= MAX_TENSORS and self.parameters <= MAX_PARAMETERS, f"{problem} {remedy}")
        if parameter.numel() > 10**6:
            copies = 4 if self.device.type == "cpu" and not self.args.evaluate else 1  # with gradients and Adam's two
            require_memory(4 * copies * self.parameters, "A part of the networks alone", remedy)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def load(self, agent: nn.Module, path: Path) -> None:
        """For --evaluate: take the weights alone. A video or export will go beside them."""
        self.sizing.close()
        saved = load_weights(agent, Path(path))
        self.step, self.trained_seconds = saved["step"], saved["seconds"]
        self.dir = Path(self.args.run_dir or Path(path).parent)
        require(not self.dir.is_file(), f"--run-dir {self.dir} is a file. Name a folder.")
        check_outputs(self.dir, self.args)

    def start(
        self,
        env: Recorder | Envs,
        agent: nn.Module,
        replay: Ring | None = None,
        sources: Iterable[Path] = (),
        /,
        **parts: Any,
    ) -> None:
        """Resume the run if there is one. Checkpoints hold agent's children and each part's state_dict().

        `sources` are input files. Their bytes, like the script's, decide the default directory, and must not change.
        """
        self.agent, self.replay, self.parts = agent, replay, numbered(parts) | {"env": env}
        self.envs = env if isinstance(env, Envs) else [env]
        for each in self.envs:
            each.role = "training"
        env = self.envs[0]
        self.cleanup.enter_context(env.seeding_globals())
        self.sizing.close()
        init, taken = getattr(self.args, "init", None), ""
        if isinstance(init, Path):  # a script whose --init is text reads it itself
            sources, taken = [*sources, init], take_weights(agent, init.expanduser())
        args, files = self.args, [path for source in sources if (path := Path(source).expanduser()).is_file()]
        self.inputs = {str(path): digest_of(path) for path in files if path.suffix != ".py"}  # code may change
        self.dir = Path(args.run_dir or default_dir(args, env, files))
        optional = {r"video\..*": args.video, r"policy\..*": args.export, r"step-.*": args.keep_every}
        optional[r"policy\.onnx"] = args.onnx
        spared = "|".join(name for name, written in optional.items() if not written)
        self.cleanup.enter_context(claim(self.dir, args.overwrite, files, spared))
        check_outputs(self.dir, args, files)

        if (self.dir / "last.pt").exists():
            self.restore()
        else:
            self.save()
            say(f"Starting from step 0 in {self.dir}" + f"\n{taken}" * bool(taken))
            for twin in () if args.run_dir else unfinished_twins(self.dir, args):
                problem = "An unfinished run has these settings and other code or data."
                self.caveats.append(f"{problem} If the data are the same, --run-dir {twin} continues it.")
        for notice in [*self.caveats, *env.notices]:
            say(notice)
        self.logger = Logger(self.dir, self.logged_rows, self.tracking.get("rows", 0) if args.track else None)
        self.cleanup.callback(self.logger.close)
        if args.track:
            self.start_tracking()

        if not (self.result and (self.dir / "result.json").exists()):
            (self.dir / "result.json").unlink(missing_ok=True)
            flags = read_checkpoint(self.dir / "last.pt", self.script)["args"] if self.result else plain(args)
            versions = {name: version(name) for name in ("torch", "numpy", "gymnasium", "tyro")}
            versions["python"] = platform.python_version()
            write_json(flags | {"script": self.script, "versions": versions}, self.dir / "args.json")

        pause = 0.2 if sys.stderr.isatty() else 10
        self.bar = tqdm(total=self.budget, initial=self.step, unit="step", mininterval=pause, disable=bool(self.result))
        self.cleanup.callback(self.bar.close)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))

    def start_tracking(self) -> None:
        """A resumed run finds its W&B run's id in the checkpoint, and sends the rows that W&B lacks."""
        last, identity = self.dir / "last.pt", self.tracking.setdefault("id", uuid.uuid4().hex[:12])
        self.tracker = self.cleanup.enter_context(Tracker(self.args, self.dir, identity))
        if self.tracker.working:
            self.tracking["rows"] = self.logged_rows
            save(read_checkpoint(last, self.script) | {"tracking": self.tracking}, last)
            self.send_rows()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For work before step 1. Episodes played inside are no part of training, and do not count in the budget."""
        for env in self.envs:
            env.role = "preparation"
        yield
        for env in self.envs:
            env.role, env.total_steps, env.ended = "training", self.step, env.ended or self.step == 0

    def on_signal(self, number: int, _: object) -> None:
        if self.stop_signal == number == signal.SIGINT:
            sys.exit(128 + number)  # a second Ctrl-C does not wait
        self.stop_signal = number

    def restore(self) -> None:
        path = self.dir / "last.pt"
        saved = read_checkpoint(path, self.script)
        require("parts" in saved, f"{path} holds weights only, so it cannot be continued. Use --evaluate.")
        then, now = stored_flags(saved, self.args), plain(self.args)
        stored = settings(then)
        changed = [f"{flag(k)} {stored[k]} (now {v})" for k, v in settings(now).items() if stored[k] != v]
        remedy = "choose another --run-dir, or discard that run with --overwrite."
        require(not changed, f"{self.dir} was started with {', '.join(changed)}.\nRepeat those settings, {remedy}")
        began_with = Counter(saved.get("inputs", self.inputs).values())
        if began_with != Counter(self.inputs.values()):
            name = next((name for name, digest in self.inputs.items() if digest not in began_with), "An input file")
            raise UserError(f"{name} has changed since this run began.\nRestore it, {remedy}")

        self.step, self.best, self.last_due = saved["step"], saved["best"], saved["last_due"]
        self.chunks, self.logged_rows, self.tracking = saved["chunks"], saved["logged_rows"], saved.get("tracking", {})
        self.result = saved["result"] if self.step >= self.budget else {}
        self.started -= saved["seconds"]
        load_weights(self.agent, path)
        if self.result:
            say(f"Already finished at step {self.step} in {self.dir}. Raise the budget to go on, or --evaluate.")
        else:
            say(f"Continuing from step {self.step} in {self.dir}")
        if self.step > self.budget and then.get("total_timesteps") != now.get("total_timesteps"):
            self.caveats.append(f"It is past the budget of {self.budget}: the result is that of step {self.step}.")
            vars(self.args)["total_timesteps"] = self.step  # under which a report files it
        if self.result:
            scoring = [name for name in SCORING if then.get(name) != now.get(name)]
            if asked := ", ".join(f"{flag(name)} {then[name]} (now {now[name]})" for name in scoring):
                self.caveats.append(
                    f"The result is the stored one, scored with {asked}. --evaluate {path} scores anew."
                )
            return

        former = [name for name, value in self.args.FORMER.items() if now[name] == value]
        if "rules" in former:
            kept = "".join(f", {flag(name)} {now[name]}" for name in former if name != "rules")
            say(f"It began under an earlier release, and keeps that one's rules for spaces and data{kept}.")
        elif former:
            say(f"It keeps {', '.join(f'{flag(name)} {now[name]}' for name in former)}, with which it began.")
        if self.replay is not None:
            load_rows(self.replay, self.chunks, self.dir)
        for name, part in self.parts.items():
            part.load_state_dict(saved["parts"][name])
        torch.set_rng_state(saved["random"]["cpu"])
        if self.device.type != "cpu" and self.device.type in saved["random"]:
            torch.get_device_module(self.device).set_rng_state(saved["random"][self.device.type], self.device)

    def weights(self) -> dict[str, Any]:
        networks = {name: dict(network.state_dict()) for name, network in self.agent.named_children()}
        origin = {"format": FORMAT, "script": self.script, "args": plain(self.args)}
        return origin | {"step": self.step, "seconds": self.seconds, "networks": networks}

    def keep(self, name: str) -> None:
        """A copy of the weights and settings, under one of the names in RUN_FILE."""
        save(self.weights(), self.dir / name)

    def save(self) -> None:
        if self.replay is not None:
            self.chunks = save_new_rows(self.replay, self.chunks, self.dir)
        random = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            random[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        if self.tracker and self.tracker.working:
            self.tracking["rows"] = self.logged_rows
        names = ("best", "last_due", "chunks", "logged_rows", "result", "inputs", "tracking")
        progress = {name: vars(self)[name] for name in names}
        save(self.weights() | progress | {"parts": parts, "random": random}, self.dir / "last.pt")
        self.send_rows()

        needed = {chunk_path(self.dir, chunk) for chunk in self.chunks}
        for path in run_files(self.dir):
            if path.parent == self.dir / "replay" and path not in needed:
                path.unlink()
        if self.step or self.stop_signal:
            shutil.rmtree(self.dir / REPLACED, ignore_errors=True)
        self.saved_at = time.monotonic()

    def send_rows(self) -> None:
        """W&B cannot take a row back, so it gets only those that a checkpoint holds."""
        if self.tracker and self.logger.unsent:
            self.tracker.send(self.logger.unsent)
            self.logger.unsent.clear()

    def checkpoint(self) -> None:
        """Call where the run could be resumed. Saves if it is time to, and exits if a signal asked."""
        self.bar.update(self.step - self.bar.n)
        if self.due("keep", self.args.keep_every):
            self.keep(f"step-{self.step}.pt")
        stopping = self.stop_signal
        if stopping or self.step >= self.budget or time.monotonic() - self.saved_at >= self.args.checkpoint_every:
            self.logger.flush()
            self.save()
        if stopping:
            without = ", without --overwrite," * self.args.overwrite
            say(f"Stopped and saved at step {self.step}. The same command{without} continues the run.")
            sys.exit(128 + stopping)

    def due(self, name: str, every: int) -> bool:
        """True once for each multiple of `every` that the step has passed; never if `every` is 0."""
        if every == 0 or self.step // every <= self.last_due.get(name, 0) // every:
            return False
        self.last_due[name] = self.step
        return True

    def evaluation_due(self) -> bool:
        return self.step < self.budget and self.due("evaluation", self.args.eval_every)

    def log(self, values: Mapping[str, float | Tensor]) -> None:
        if self.due("speed", self.args.log_every):
            values = {**values, "charts/SPS": self.step / self.seconds}
        for tag, value in values.items():
            self.logger.write(self.step, self.seconds, tag, float(value))
        self.logged_rows = self.logger.rows

    def log_episodes(self, envs: Envs) -> None:
        """Log each episode that has just ended, at the number of its last step, so that no two share one."""
        for env in envs:
            for tag, value in env.episode_metrics().items() if env.ended else ():
                self.logger.write(env.total_steps, self.seconds, tag, float(value))
        if self.logger.rows > self.logged_rows:
            self.log({})

    def log_evaluation(self, scores: dict[str, float], also: Sequence[str] = ()) -> None:
        """Log and print the return, the success rate, those of --log-info, and the scores named in `also`."""
        also = [name for name in dict.fromkeys((*also, "success_rate", *self.args.log_info)) if name in scores]
        self.last_due["evaluation"] = self.step
        self.log({"eval/return": scores["return_mean"]} | {f"eval/{name}": scores[name] for name in also})
        others = "".join(f", {name} {scores[name]:.2f}" for name in also)
        say(f"Step {self.step}: evaluation return {scores['return_mean']:.1f} ± {scores['return_std']:.1f}{others}")
        if scores["return_mean"] > self.best:
            self.best = scores["return_mean"]
            self.keep("best.pt")

    def finish(self, scores: dict[str, float], also: Sequence[str] = ()) -> None:
        """Record the final evaluation, unless the run had finished before."""
        if self.result:
            return
        seconds = self.trained_seconds if self.args.evaluate else self.seconds
        self.result = scores | {"steps": self.step, "seconds": round(seconds, 1)}
        if not self.args.evaluate:
            self.bar.close()
            if "return_mean" in scores and self.last_due.get("evaluation") != self.step:
                self.log_evaluation(scores, also)
            self.logger.flush()
            self.save()

    def report(self, plot: str = "") -> dict[str, float]:
        """Write the result, and the curve of the returns or the tag `plot`. The result is stdout's last line."""
        if not self.args.evaluate:
            write_json(self.result, self.dir / "result.json")
            self.logger.draw_curve(self.dir / "curve.png", f"{self.script} on {self.args.env or 'data alone'}", plot)
            say(f"Curve: {self.dir / 'curve.png'}")
        if self.args.onnx:
            write_onnx(self.dir)
        if self.tracker:
            self.tracker.conclude(self.result, self.dir / "video.mp4" if self.args.video else None)
        print(json.dumps(self.result), flush=True)
        return self.result
