"""The exported policy: policy.pt2, policy.json and policy.onnx."""

import copy
import importlib
import io
import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map

from ..errors import UserError, require, say
from ..files import check_archive, write_atomically, write_json
from ..randomness import own_random_state
from .adapter import InOwnSpaces, name_of
from .recorder import Recorder
from .spaces import as_tensors, blank_obs

NOT_FINITE = "The observation, the state or the action is not finite"


def export(policy: nn.Module, source: Recorder | gym.Space, folder: Path, step: int, **facts: Any) -> None:
    """`policy` maps an observation and a state to an action and the next state. `facts` go into policy.json.

    Among them, `names` may name the numbers of "action", and of "obs" or each "obs.KEY", as a recording does.
    Given an environment, the program works in that one's own spaces. Given a space, it takes observations from it.
    """
    facts = {"state_size": 0, "step": step, "action_repeat": 1} | facts
    if isinstance(source, gym.Space):
        return export_policy(policy, as_tensors(blank_obs(source), source), facts, folder)

    facts["action_repeat"] = source.args.env_options().action_repeat
    obs = as_tensors(blank_obs(source.own_space), source.own_space)
    if source.args.frames_as_vector:
        obs = tree_map(lambda x: x.float() if x.ndim > 3 else x, obs)
    if not (source.observations.unchanged and source.own_actions.unchanged):
        policy = adapted = InOwnSpaces(policy, source.observations, source.own_actions, facts)
        facts = adapted.facts
    export_policy(policy, obs, facts, folder)


def export_policy(policy: nn.Module, obs: Any, facts: dict[str, Any], folder: Path) -> None:
    """Write policy.pt2, traced on the example `obs`, and `facts` as policy.json. The live networks are untouched."""
    frozen = copy.deepcopy(policy).cpu().requires_grad_(False)
    state = torch.zeros(facts["state_size"])
    archive = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_flat_weights")  # nn.LSTM and nn.GRU set these, and export correctly
        torch.export.save(torch.export.export(Guarded(frozen), (obs, state)), archive)
    with own_random_state(0):
        action, _ = frozen(obs, state)
    facts = described(facts, obs, action, state)
    with write_atomically(folder / "policy.pt2") as partial:
        partial.write_bytes(archive.getbuffer())
        write_json(facts, folder / "policy.json")  # only once the program has found room
    say(f"Policy: {folder / 'policy.pt2'}")


class Guarded(nn.Module):
    """A NaN or an infinity raises an error. No action is safe in its place: clipped, it would be a jump to a bound."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Any, state: Tensor) -> tuple[Any, Tensor]:
        self.check([obs, state])
        action, state = self.policy(obs, state)
        self.check(action)
        return action, state

    def check(self, values: Any) -> None:
        for value in filter(torch.is_floating_point, tree_leaves(values)):
            torch._assert_async(value.isfinite().all(), NOT_FINITE)


def named_parts(root: str, value: Any) -> dict[str, Tensor]:
    """A tensor under the name `root`, or each of a dict's or tuple's under root.KEY."""
    return {
        name_of(tuple(getattr(key, "key", getattr(key, "idx", "")) for key in path), root): part
        for path, part in tree_leaves_with_path(value)
    }


def described(facts: dict[str, Any], obs: Any, action: Any, state: Tensor) -> dict[str, Any]:
    """With every input and output, and the names that `facts` has for their numbers."""
    names = dict(facts.get("names", {}))
    names.setdefault("obs", [name for key in names if key.startswith("obs.") for name in names[key]])  # if joined
    actions = named_parts("action", action)
    remaining = names.pop("action", [])
    for key, part in actions.items():
        names[key], remaining = remaining[: part.numel()], remaining[part.numel() :]

    def describe(key: str, part: Tensor) -> dict[str, Any]:
        entry = {"name": key, "shape": list(part.shape), "dtype": str(part.dtype).removeprefix("torch.")}
        labels = names.get(key)
        return entry | {"names": labels} if labels and len(labels) == math.prod(part.shape) else entry

    inputs = [describe(*pair) for pair in (named_parts("obs", obs) | {"state": state}).items()]
    outputs = [describe(*pair) for pair in (actions | {"next_state": state}).items()]
    known = {key: value for key, value in facts.items() if key != "names" and value is not None}
    return known | {"inputs": inputs, "outputs": outputs}


def write_onnx(folder: Path) -> None:
    """Translate policy.pt2. It maps obs, or obs.KEY for each part, and state to action and next_state."""
    op = importlib.import_module("onnxscript").opset18

    def hypot(a: Any, b: Any) -> Any:  # torch translates neither of these two
        return op.Sqrt(op.Add(op.Mul(a, a), op.Mul(b, b)))

    def prod(x: Any, axes: list[int]) -> Any:
        return op.ReduceProd(x, op.Constant(value_ints=axes), keepdims=0)

    program = torch.export.load(folder / "policy.pt2")
    facts = json.loads((folder / "policy.json").read_bytes())
    inputs, outputs = ([entry["name"] for entry in facts[side]] for side in ("inputs", "outputs"))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    with warnings.catch_warnings(action="ignore"), write_atomically(folder / "policy.onnx") as partial:
        extras: Any = {torch.ops.aten.hypot.default: hypot, torch.ops.prims.prod.default: prod}
        model = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, custom_translation_table=extras, verbose=False
        )
        assert model is not None
        partial.write_bytes(guarded_onnx(model.model_proto).SerializeToString())
    say(f"Policy: {folder / 'policy.onnx'}")


def guarded_onnx(model: Any) -> Any:
    """ONNX has no assertions. In place of `Guarded`'s, the actions wait for a reshape that a NaN makes impossible."""
    onnx = importlib.import_module("onnx")
    graph = model.graph
    actions = {output.name: f"unchecked.{output.name}" for output in graph.output[:-1]}
    for node in graph.node:
        node.input[:] = [actions.get(name, name) for name in node.input]
        node.output[:] = [actions.get(name, name) for name in node.output]

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"guard.{len(graph.node)}"
        graph.node.append(onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

    floats = [x for x in (*graph.input, *graph.output[:-1]) if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    total = add("Constant", value_float=0.0)
    for name in (actions.get(x.name, x.name) for x in floats):
        total = add("Add", total, add("ReduceSum", add("Sub", name, name), keepdims=0))  # x - x is 0, or else NaN
    one = add("Constant", value_ints=[1])
    length = add("Add", one, add("Cast", add("IsNaN", total), to=onnx.TensorProto.INT64))
    reshaped = add("Reshape", one, length, name=NOT_FINITE)
    passed = add("Cast", add("ReduceMax", reshaped, keepdims=0), to=onnx.TensorProto.BOOL)
    for name, unchecked in actions.items():
        graph.node.append(onnx.helper.make_node("Where", [passed, unchecked, unchecked], [name]))
    return model


def load_policy(path: Path, space: gym.Space) -> tuple[nn.Module, dict[str, Any]]:
    """An exported policy that takes observations from `space`, and the facts beside it."""
    facts_path = path.with_suffix(".json")
    for needed in (path, facts_path):
        require(needed.is_file(), f"{needed} is missing. --export writes a policy.pt2 and a policy.json; keep both.")
    try:
        facts = {"action_repeat": 1} | json.loads(facts_path.read_bytes())
        torch.zeros(facts["state_size"])
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{facts_path} is damaged or has no state_size. Export the policy again.") from None
    try:
        check_archive(path)
        program = torch.export.load(path)
    except Exception:
        raise UserError(f"{path} is damaged or not an exported policy. Export it again.") from None

    examples = program.example_inputs[0][0], as_tensors(blank_obs(space), space)
    takes, given = (tree_map(lambda x: str(tuple(x.shape)), example) for example in examples)
    require(takes == given, f"{path} takes observations of shape {takes}, not of shape {given}.")
    return program.module().requires_grad_(False), facts
