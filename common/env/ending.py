"""How a script's `train` ends: the video, the export, the verdict and the report."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from torch import nn

from ..run import Run
from .evaluation import Make, Player
from .export import export, write_onnx
from .opening import make_env
from .recorder import Recorder
from .verdict import give_verdict
from .video import record_video


def conclude(
    run: Run,
    source: Recorder | gym.Space,
    players: Player | Sequence[Player],
    policy: nn.Module,
    facts: dict[str, Any],
    make: Make = make_env,
    plot: str = "",
    data_return: float | None = None,
) -> dict[str, float]:
    """Film `players` and export `policy` if the flags ask for that, and return the result.

    `source` and `facts` are as for `export`, and `plot` as for `Run.report`. `data_return` is the mean return of a
    recording, which the score is then compared with.
    """
    outputs = [run.file(name).name for name in run.outputs()]
    if "video.mp4" in outputs:
        record_video(players, run.args, run.dir, make)
    if "policy.pt2" in outputs:
        labels = {key: run.recording[key] for key in ("names", "fps") if key in run.recording}
        export(policy, source, run.dir, run.step, **facts, **labels)
    if "policy.onnx" in outputs:
        (run.dir / "policy.onnx").unlink(missing_ok=True)  # if the translation fails, no older policy is left there
        write_onnx(run.dir)
    if run.just_scored and run.keep_best and isinstance(source, Recorder):
        give_verdict(run, source, make, facts, data_return)
    return run.report(plot)
