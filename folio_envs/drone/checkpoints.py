"""Opening a checkpoint of any of PVN's phases, as the start of another."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from .._common import common, require
from .data import Args

SIZES = ("word_size", "text_size", "channels", "image_layers", "map_cells", "levels", "level_convs", "units")
FITTED_TO = (*SIZES, "unobserved", "blend", "blur")  # with other values, the weights do not mean what they did


def read_pvn(path: Path) -> dict[str, Any]:
    saved = common.files.load(path)
    script = str(saved.get("script")) if isinstance(saved, dict) else ""
    require(script.startswith("pvn_"), f"{path} is not a checkpoint of PVN. Name a last.pt that a pvn_ script wrote.")
    return common.read_checkpoint(path, script)


def typed(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return common.flags.flag(name if value else f"no_{name}")
    return f"{common.flags.flag(name)} {value}"


def take_over(args: Args, **networks: nn.Module) -> None:
    """A phase's own networks go on from --init's, if it has them."""
    saved = read_pvn(Path(args.init).expanduser())["networks"]
    for name in networks.keys() & saved.keys():
        networks[name].load_state_dict(saved[name])


def check_sizes(args: Args, stored: dict[str, Any], path: Path) -> None:
    fixed = SIZES if args.evaluate else FITTED_TO
    other = [typed(name, stored[name]) for name in fixed if stored[name] != vars(args)[name]]
    width, now = (json.loads(kwargs).get("width", 64) for kwargs in (stored["env_kwargs"], args.env_kwargs))
    if width != now:
        other.append(f"""--env-kwargs '{{"width": {width}}}'""")
    require(not other, f"{path} has other sizes: {' '.join(other)}. Give the same flags.")


def stored_init(args: Args) -> str:
    """The --init of the run that an explicit --run-dir would continue, if there is one."""
    if args.run_dir and (last := Path(args.run_dir, "last.pt")).exists() and not args.overwrite:
        return read_pvn(last)["args"]["init"]
    return ""


def shared_flags(args: Args, shared_args: type) -> dict[str, Any]:
    """Those of the task and the model that the user gave to a later phase, to hand on to the first."""
    unshared = (
        (common.flags.PER_COMMAND | common.flags.ADJUSTABLE | {"resolved", "instruction"}) - {"device", "threads"}
    ) | {"dev_episodes", "stop_threshold"}
    shared = {field.name for field in fields(shared_args)} - unshared
    return {name: vars(args)[name] for name in shared if vars(args)[name] != getattr(type(args), name)}
