"""The flags that every script shares, and which of them a run stores."""

import json
import math
import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import tyro


class Range(NamedTuple):
    low: float
    high: float
    text: str


Count = Annotated[int, Range(1, sys.maxsize, "at least 1")]
Whole = Annotated[int, Range(0, sys.maxsize, "at least 0")]
Size = Annotated[int, Range(1, 65_536, "at least 1 and at most 65,536")]  # a network's width
SizeOr0 = Annotated[int, Range(0, 65_536, "at least 0 and at most 65,536")]
Layers = Annotated[int, Range(1, 256, "at least 1 and at most 256")]  # a network's depth
LayersOr0 = Annotated[int, Range(0, 256, "at least 0 and at most 256")]
EnvCount = Annotated[int, Range(1, 1024, "at least 1 and at most 1,024")]
Positive = Annotated[float, Range(sys.float_info.min, sys.float_info.max, "finite and above 0")]
NonNegative = Annotated[float, Range(0, sys.float_info.max, "finite and at least 0")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Discount = Annotated[float, Range(0, math.nextafter(1, 0), "at least 0 and below 1")]

# A setting that `Run.choose` fills in. The value in Args is then only for an agent that is built without a run.
T = TypeVar("T")
FROM_TASK = tyro.conf.arg(help_behavior_hint="(default: from the task)")
FromTask = Annotated[T, FROM_TASK]


class EnvOptions(NamedTuple):
    """What a script wants done to its environment, after --wrappers."""

    action_repeat: int = 1
    events: tuple[str, ...] = ()  # flags in `info` that count for a decision if any of its repeated steps raises them
    pixels: bool = False  # rendered frames replace the observation
    stack_frames: int = 1


class NamedFields:
    """Notes the fields that a caller names. They win over a preset or a stored run, even at their defaults."""

    __slots__ = ("named",)  # so that it is no field, and not in vars(args)
    named: set[str]

    def __new__(cls: Any, *_: Any, **named: Any) -> Any:
        args = super().__new__(cls)
        is_copy = len(named) == len(fields(cls))  # dataclasses.replace names them all
        args.named = set() if is_copy else set(named)
        return args


@dataclass
class RunArgs(NamedFields):
    env: str = ""  # Gymnasium id; each script has its own default
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"g": 9.81}'
    seed: Whole = 1  # random seed; on a CPU, the same seed gives the same weights

    _: KW_ONLY
    wrappers: tuple[str, ...] = ()  # Gymnasium wrappers, in order: module:Class or 'module:Class(key=literal, ...)'
    num_envs: EnvCount = 1  # parallel environments
    env_processes: bool = False  # one subprocess per environment; faster if a step takes over a millisecond
    frames_as_vector: bool = False  # flatten stacked frames into a vector, instead of taking them as an image
    sort_entries: bool = False  # join a nested observation's parts in sorted order, instead of Gymnasium's

    run_dir: Path | None = None  # a run already here is resumed; None is runs/SCRIPT/ENV-HASH/seed-N
    overwrite: bool = False  # start afresh, moving the run in that folder to .replaced/
    checkpoint_every: NonNegative = 60  # seconds between checkpoints
    keep_every: Whole = 0  # steps between numbered checkpoints of the weights; 0 keeps none

    evaluate: Path | None = None  # evaluate this checkpoint with its stored settings, without training
    eval_every: Whole = 2000  # steps between evaluations during training, which choose best.pt; 0 is none
    eval_episodes: Count = 20  # episodes per evaluation; the final one resets episode i with seed 1000 + i
    eval_envs: Whole = 0  # parallel evaluation episodes; 0 is one, or up to 32 where copies are known to be independent
    eval_max_steps: Count = 200_000  # step limit of an evaluation episode
    eval_sampled: bool = False  # evaluate and export the stochastic policy, which acts as it does in training

    video: bool = False  # also record one evaluation episode as video.mp4
    export: bool = False  # also export the policy as policy.pt2, which runs with torch alone
    onnx: bool = False  # --export, and also write policy.onnx
    render: bool = False  # show the final evaluation live

    log_every: Count = 100  # steps between logged losses
    log_info: tuple[str, ...] = ()  # keys of an episode's last info, to log and to average into the result
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "folio-rl"  # the W&B project
    wandb_entity: str = ""  # the W&B team; by default your own

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto is cuda where there is one, else cpu
    threads: Count = 1  # CPU threads for torch; small networks are quickest on one
    compile: bool = False  # compile the update with torch.compile
    cuda_graph: bool = True  # on CUDA, capture the update and replay it; turn it off to step through its Python

    keeps_wrappers: tyro.conf.Suppress[bool] = False  # it began before harmful wrappers were refused
    unshortened: tyro.conf.Suppress[tuple[Any, ...]] = ()  # (name, value) of each default that a small budget cut
    undecided: tyro.conf.Suppress[tuple[str, ...]] = ()  # the FromTask settings that nothing else has given a value
    resolved: tyro.conf.Suppress[bool] = False  # the preset or the stored settings have been applied

    UNSTORED: ClassVar[tuple[str, ...]] = ()  # a script's flags that change nothing that is learned or scored
    REPEATABLE: ClassVar[tuple[str, ...]] = ()  # a script's lists to which a repeated flag adds

    def is_undecided(self, name: str) -> bool:
        """Whether it is left to the task. A program may have assigned it since the flags were read."""
        return name in self.undecided and getattr(self, name) == getattr(type(self), name)

    def env_options(self) -> EnvOptions:
        return EnvOptions()

    def fitted_defaults(self) -> dict[str, Any]:
        """Defaults that follow from the other settings. A new run takes them, unless a flag says otherwise."""
        return {}


# These belong to one command, so a resumed or evaluated run does not inherit them.
PER_COMMAND = {"run_dir", "overwrite", "evaluate", "video", "export", "onnx", "render", "track"}
PER_COMMAND |= {"device", "threads", "compile", "cuda_graph"}
# These are inherited, but may be changed. Those of SCORING decide what a result means.
SCORING = ("eval_episodes", "eval_max_steps", "eval_sampled", "log_info")
ADJUSTABLE = {*SCORING, "total_timesteps", "preset", "eval_every", "eval_envs", "env_processes", "keeps_wrappers"}
ADJUSTABLE |= {"log_every", "checkpoint_every", "keep_every", "wandb_project_name", "wandb_entity"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """Numbers, words, switches and tuples, as they would be typed."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [flag(name), *map(str, value)]
        else:
            words.append(f"{flag(name)} {value}")
    return " ".join(words)


def plain(args: RunArgs) -> dict[str, Any]:
    """The flags as a run stores them, in JSON's types."""
    left_out = ("resolved", "undecided", "unshortened", *args.UNSTORED)
    flags = {name: value for name, value in vars(args).items() if name not in left_out}
    return json.loads(json.dumps(flags, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


def settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Of stored flags, those that decide what is learned. They cannot change when a run is resumed."""
    kept = {name: value for name, value in flags.items() if name not in PER_COMMAND | ADJUSTABLE}
    return kept | {"env_kwargs": json.loads(flags["env_kwargs"])}


def script_of(args: RunArgs) -> Path:
    """The file that defines the script's Args, even where a program has subclassed them."""
    script_args = next((cls for cls in type(args).__mro__ if RunArgs in cls.__bases__), RunArgs)
    return Path(getattr(sys.modules.get(script_args.__module__), "__file__", script_args.__module__))
