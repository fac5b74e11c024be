"""Fine-tuning: starting from another run's weights, for --init."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from .errors import require
from .files import read_checkpoint


def take_weights(agent: nn.Module, path: Path) -> str:
    """Copy each tensor whose name and shape fit. Returns an account of what was taken and what was left.

    A module with an `inherited` attribute holds normalisation statistics. They are taken all or none, and that
    attribute then tells it not to refit them. A module keeps the buffers that its `own` names.
    """
    networks = read_checkpoint(path, None)["networks"]
    theirs = {f"{name}.{key}": value for name, state in networks.items() for key, value in state.items()}
    mine = agent.state_dict()
    fitting = {name for name in mine if name in theirs and theirs[name].shape == mine[name].shape}

    statistics: list[Any] = []
    for prefix, module in agent.named_modules(remove_duplicate=False):
        fitting -= {f"{prefix}.{name}" for name in getattr(module, "own", ())}
        if hasattr(module, "inherited"):
            names = {f"{prefix}.{name}" for name in module.state_dict() if name not in getattr(module, "own", ())}
            if names & theirs.keys() and names & theirs.keys() <= fitting:
                statistics.append(module)
            else:
                fitting -= names

    layers = [name for name, weight in agent.named_parameters() if name in fitting and weight.ndim > 1]
    require(layers, f"--init {path}: no layer of it fits these networks. Use its script, and the sizes of its run.")
    agent.load_state_dict({name: theirs[name] for name in fitting}, strict=False)
    for module in statistics:
        module.inherited = make_lasting(module)

    account = f"From {path}, took {len(fitting)} of {len(mine)} tensors: {briefly(fitting, set(mine))}."
    if left := mine.keys() - fitting:
        account += f"\nLeft as new: {briefly(left, set(mine))}."
    if unused := theirs.keys() - mine.keys():
        account += f"\nFound no place for: {briefly(unused, set(theirs))}."
    return account


def make_lasting(statistics: nn.Module) -> bool:
    """Whether a `mean` and a `var` or `std` were fitted to anything that varied.

    If so, an entry that was constant gets its own size as its unit, since the new environment may change it.
    """
    buffers = dict(statistics.named_buffers())
    if "mean" not in buffers or not buffers.keys() & {"var", "std"}:
        return True
    mean, power = buffers["mean"], 2 if "var" in buffers else 1
    spread = buffers["var" if power == 2 else "std"]
    constant = spread ** (1 / power) <= 2e-6 * mean.abs() + 2e-12
    if constant.all() or buffers.get("count") == 0 or spread.max() >= 1e30:  # the last two were never fitted
        return False
    if not getattr(statistics, "pooled", False):
        spread.copy_(torch.where(constant, (mean.abs() + (mean == 0)) ** power, spread))
    return True


def briefly(chosen: set[str], names: set[str]) -> str:
    """A module's name stands for all its tensors."""

    def shortest(name: str) -> str:
        prefixes = (".".join(name.split(".")[:length]) for length in range(1, name.count(".") + 2))
        return next(prefix for prefix in prefixes if not any(rest.startswith(f"{prefix}.") for rest in names - chosen))

    return ", ".join(sorted(set(map(shortest, chosen))))
