"""Starting from another run's weights, for --init."""

from pathlib import Path
from typing import Any

from torch import nn

from .errors import require
from .files import read_checkpoint


def take_weights(agent: nn.Module, path: Path) -> str:
    """Copy each tensor whose name and shape fit. Returns an account of what was taken and what was left.

    A module with an `inherited` attribute holds normalisation statistics. They are taken all or none, and unless its
    `has_spread` is false, that attribute then tells it not to refit them. A module keeps the buffers in its `own`.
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
        module.inherited = bool(getattr(module, "has_spread", True))

    account = f"From {path}, took {len(fitting)} of {len(mine)} tensors: {briefly(fitting, set(mine))}."
    if left := mine.keys() - fitting:
        account += f"\nLeft as new: {briefly(left, set(mine))}."
    if unused := theirs.keys() - mine.keys():
        account += f"\nFound no place for: {briefly(unused, set(theirs))}."
    return account


def briefly(chosen: set[str], names: set[str]) -> str:
    """A module's name stands for all its tensors."""

    def shortest(name: str) -> str:
        prefixes = (".".join(name.split(".")[:length]) for length in range(1, name.count(".") + 2))
        return next(prefix for prefix in prefixes if not any(rest.startswith(f"{prefix}.") for rest in names - chosen))

    return ", ".join(sorted(set(map(shortest, chosen))))
