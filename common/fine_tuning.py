"""Fine-tuning: starting from another run's weights, for --init."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .checkpoints import OWN, read_checkpoint
from .errors import require


def take_weights(agent: nn.Module, path: Path, statistics: Any = (), keep: Iterable[Tensor] = ()) -> str:
    """Copy each tensor whose name and shape fit, but for those in `keep`. Returns an account of what was taken.

    `statistics` is the class, or the classes, of the modules that hold normalisation statistics. Such a module's
    tensors are taken all or none, and if they are, its `inherit()` is then called.
    """
    theirs: dict[str, Tensor] = {}
    for network, state in read_checkpoint(path)["networks"].items():
        theirs |= {key if network == OWN else f"{network}.{key}": value for key, value in state.items()}
    mine = agent.state_dict(keep_vars=True)
    kept = set(map(id, keep))
    wanted = {name for name, tensor in mine.items() if id(tensor) not in kept}
    fitting = {name for name in wanted & theirs.keys() if theirs[name].shape == mine[name].shape}

    heirs: list[Any] = []
    for prefix, module in agent.named_modules(remove_duplicate=False):
        if isinstance(module, statistics):
            names = {f"{prefix}.{name}" for name in module.state_dict()} & wanted & theirs.keys()
            if names and names <= fitting:
                heirs.append(module)
            else:
                fitting -= names

    layers = [name for name, weight in agent.named_parameters() if name in fitting and weight.ndim > 1]
    require(layers, f"--init {path}: no layer of it fits these networks. Use its script, and the sizes of its run.")
    agent.load_state_dict({name: theirs[name] for name in fitting}, strict=False)
    for module in heirs:
        module.inherit()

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
