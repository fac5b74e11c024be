"""Gymnasium's vector environments, with an order for each member: reset with this seed, step, or wait."""

import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from .errors import UserError
from .recorder import seed_globals

Order = tuple[str, Any] | None  # ("open", a function), ("reset", a seed), ("step", an action), or None to wait
CLOSING_SECONDS = 10  # that a worker has to close its environment, before it is killed


class Anything(gym.Space):
    """Gymnasium batches the values of a space that it does not know as a tuple, untouched."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Anything)


class Member(gym.Env):
    """To a vector environment, an order is the action and its outcome the observation."""

    observation_space = action_space = Anything()

    def __init__(self, env: Any = None) -> None:
        self.env = env

    def obey(self, verb: str, argument: Any) -> Any:
        if verb == "step":
            return self.env.step(argument)
        seed_globals(argument)
        return self.env.reset(seed=argument)

    def step(self, order: Order) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return order and self.obey(*order), 0.0, False, False, {}


class Neighbour(Member):
    """One of several in a process. Each has its own state of np.random and random, as it would have if alone."""

    numpys: Any = None
    pythons: Any = None

    def obey(self, verb: str, argument: Any) -> Any:
        if verb == "step":
            np.random.set_state(self.numpys)
            random.setstate(self.pythons)
        outcome = super().obey(verb, argument)

        # Reading the states costs more than many a step. A draw from each tells if they have moved, and is then undone.
        draws = np.random.mtrand.get_bit_generator().random_raw(), random.getrandbits(32)
        if verb == "reset" or draws != self.next_draws or self.has_spare_gaussian:
            name, key, position, *spare = np.random.get_state()
            version, words, spare_gaussian = random.getstate()
            self.numpys = name, np.asarray(key).tolist(), int(position) - 1, *spare
            self.pythons = version, (*words[:-1], words[-1] - 1), spare_gaussian
            self.next_draws: Any = draws
            self.has_spare_gaussian: Any = spare[0] or spare_gaussian is not None
        return outcome


class Worker(Member):
    """One with a process of its own. It leaves Ctrl-C and SIGTERM to the run, and ends when the run's process does."""

    def obey(self, verb: str, argument: Any) -> Any:
        try:
            if verb == "reset":
                torch.manual_seed(argument)
            return self.open(argument) if verb == "open" else super().obey(verb, argument)
        except Exception as error:
            trace = f"In the environment's process:\n{traceback.format_exc()}"
            try:
                raised = pickle.loads(pickle.dumps(error))
            except Exception:
                raised = RuntimeError(f"{type(error).__name__}: {error}")
            raised.add_note(trace)
            return raised

    def open(self, make: bytes) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)  # a simulator's own processes would inherit SIG_IGN
        threading.Thread(target=self.follow_parent, daemon=True).start()
        self.env = pickle.loads(make)()

    def follow_parent(self) -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            time.sleep(2)  # for a worker that is between steps to close its environment
            os._exit(1)

    def close(self) -> None:
        if self.env is not None:
            self.env.close()


class InProcess:
    def __init__(self, envs: Sequence[gym.Env]) -> None:
        member = Neighbour if len(envs) > 1 else Member
        self.vector = gym.vector.SyncVectorEnv([partial(member, env) for env in envs], copy=False)

    def __call__(self, orders: Sequence[Order]) -> Sequence[Any]:
        return self.vector.step(tuple(orders))[0]


class Processes:
    """They are not forked from the run, whose OpenGL, CUDA and threads would not survive a fork."""

    def __init__(self, count: int) -> None:
        context = "spawn" if sys.platform == "win32" else "forkserver"
        if context == "forkserver":  # which then imports the slow packages once for all workers
            multiprocessing.set_forkserver_preload(["torch.utils.tensorboard", "matplotlib.figure", __name__])
        try:
            self.vector = gym.vector.AsyncVectorEnv([Worker] * count, False, False, context, daemon=False)
        except (EOFError, ConnectionError):
            remedy = 'A program that calls train() must do so under `if __name__ == "__main__":`.'
            raise UserError(f"The processes of --env-processes did not start.\n{remedy}") from None

    def open(self, make: Callable[[], gym.Env]) -> None:
        pickled = gym.vector.utils.CloudpickleWrapper(make).__getstate__()
        self([("open", pickled)] * self.vector.num_envs)

    def __call__(self, orders: Sequence[Order]) -> Sequence[Any]:
        try:
            outcomes = self.vector.step(tuple(orders))[0]
        except (EOFError, ConnectionError):
            self.close()
            codes = [process.exitcode for process in self.vector.processes]
            index = next((index for index, code in enumerate(codes) if code), 0)
            problem = f"The process of environment {index} died with exit status {codes[index]}."
            raise UserError(f"{problem}\nAny checkpoint is intact, and the same command resumes from it.") from None

        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self) -> None:
        """Gymnasium's own waits for ever on a worker that is stuck, and raises on one that is dead."""
        for pipe in filter(None, self.vector.parent_pipes):
            with suppress(OSError):
                pipe.send(("close", None))
        deadline = time.monotonic() + CLOSING_SECONDS
        for pipe, process in zip(self.vector.parent_pipes, self.vector.processes, strict=True):
            # SIGTERM to the group ends the fork server, and join() then returns at once. The pipe ends with its worker.
            with suppress(EOFError, OSError):
                while pipe and pipe.poll(max(0, deadline - time.monotonic())):
                    pipe.recv_bytes()
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        self.vector.closed = True


class Remote(gym.Wrapper):
    """Stands for a worker's environment. The one inside it is closed, and is kept for its spaces and constants."""

    def __init__(self, closed: gym.Env, processes: Processes, index: int) -> None:
        super().__init__(closed)
        self.processes, self.index = processes, index

    def order(self, order: Order) -> Any:
        orders = [order if index == self.index else None for index in range(self.processes.vector.num_envs)]
        return self.processes(orders)[self.index]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.order(("reset", seed or 0))

    def step(self, action: Any) -> Any:
        return self.order(("step", action))

    def close(self) -> None:
        pass
