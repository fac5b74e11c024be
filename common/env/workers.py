"""Running an environment here or in a process of its own. Either way an order is sent, and its outcome received."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil
import torch

from .. import signals
from ..errors import UserError, say
from ..randomness import get_globals, seed_globals, set_globals

PATIENCE = 10  # seconds that a worker has to close its environment, or to answer once the run has been told to stop


def obey(env: gym.Env, verb: str, argument: Any) -> Any:
    """An order is "step" with an action, or "reset" with a seed."""
    if verb == "step":
        return env.step(argument)
    seed_globals(argument)  # many environments draw from np.random and random
    return env.reset(seed=argument)


class Local:
    """With `own_globals` it has its own state of np.random and random, as it would have if it were alone."""

    def __init__(self, env: gym.Env, own_globals: bool) -> None:
        self.env = env
        self.globals = get_globals() if own_globals else None

    def send(self, verb: str, argument: Any) -> None:
        self.order = verb, argument

    def receive(self) -> Any:
        if self.globals is None:
            return obey(self.env, *self.order)
        set_globals(self.globals)
        outcome = obey(self.env, *self.order)
        self.globals = get_globals()
        return outcome


class Remote(gym.Wrapper):
    """Stands for a worker's environment. The one inside it is closed, and is kept for its spaces and constants.

    Workers are not forked from the run, whose OpenGL, CUDA and threads would not survive a fork.
    """

    def __init__(self, closed: gym.Env, index: int) -> None:
        super().__init__(closed)
        self.index = index
        context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        if sys.platform != "win32":  # the fork server imports the slow packages once, for all workers
            context.set_forkserver_preload(["torch.utils.tensorboard", "matplotlib.figure", __name__])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,))
        self.process.start()
        self.watched = psutil.Process(self.process.pid)
        theirs.close()
        self.has_answered = False

    def send(self, verb: str, argument: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports that it has died
            self.pipe.send((verb, cloudpickle.dumps(argument) if verb == "open" else argument))

    def receive(self) -> Any:
        try:
            self.wait()
            outcome = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise self.death() from None
        self.has_answered = True
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def wait(self) -> None:
        """A dead worker's pipe may be held open by a simulator that it started, so the process is watched too."""
        seconds_since_signal = 0
        while not self.pipe.poll(1):
            if not self.is_alive():
                raise EOFError
            if signals.received:
                seconds_since_signal += 1
            if seconds_since_signal >= PATIENCE:
                self.kill()
                say(f"Environment {self.index} does not answer. The same command resumes from the last checkpoint.")
                sys.exit(128 + signals.received)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.watched.kill()

    def is_alive(self) -> bool:
        """`process.is_alive()` asks the fork server, which a SIGTERM to the whole group has ended."""
        try:
            return self.watched.is_running() and self.watched.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def death(self) -> UserError:
        self.process.join(1)
        problem = f"The process of environment {self.index} died with exit status {self.process.exitcode}."
        if self.has_answered:
            return UserError(f"{problem}\nAny checkpoint is intact, and the same command resumes from it.")
        return UserError(f'{problem}\nA program that calls train() must do so under `if __name__ == "__main__":`.')

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.send("reset", seed or 0)
        return self.receive()

    def step(self, action: Any) -> Any:
        self.send("step", action)
        return self.receive()

    def close(self) -> None:
        """`close_together` does it."""


def close_together(workers: Sequence[Remote]) -> None:
    """A worker closes its environment when its pipe closes. One that is stuck is killed."""
    for worker in workers:
        worker.pipe.close()
    deadline = time.monotonic() + PATIENCE
    while any(worker.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.01)
    for worker in workers:
        worker.kill()
        worker.process.join()


# ---- Inside a worker ----


def serve(pipe: Any) -> None:
    """It leaves Ctrl-C and SIGTERM to the run, and ends when the run's process does."""
    for number in signals.STOPPING:
        signal.signal(number, lambda *_: None)  # a simulator's own processes would inherit SIG_IGN
    threading.Thread(target=follow_parent, daemon=True).start()

    env = None
    with suppress(EOFError, ConnectionError):
        while True:
            verb, argument = pipe.recv()
            outcome = None
            try:
                if verb == "reset":
                    torch.manual_seed(argument)
                if env is None:
                    env = pickle.loads(argument)()  # the order to open
                else:
                    outcome = obey(env, verb, argument)
                answer = pickle.dumps(outcome)
            except Exception as error:
                answer = pickle.dumps(portable(error))
            pipe.send_bytes(answer)
    if env is not None:
        env.close()


def portable(error: Exception) -> Exception:
    """One that survives pickling, with the worker's traceback."""
    trace = f"In the environment's process:\n{traceback.format_exc()}"
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(trace)
    return copy


def follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        time.sleep(2)  # for a worker that is between steps to close its environment
        os._exit(1)
