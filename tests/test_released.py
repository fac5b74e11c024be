"""Every public name and flag of a release still exists, and takes its arguments in their order.

Never edit a record in tests/released/. A new release adds one:

python tests/test_released.py tests/released/VERSION.json    # from the root of that release's checkout
"""

import ast
import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path

import pytest

RECORDS = sorted(Path(__file__).with_name("released").glob("*.json"))
MODULES = [(path.stem, *entry) for path in RECORDS for entry in json.loads(path.read_text()).items()]


def arguments(function):
    """As in a `def`: `name`, `name=` with a default, `*name`, `**name`, and the marks `/` and `*`."""
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty, default=parameter.default is parameter.empty and parameter.empty)
        for parameter in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("=False", "=")


def defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))


def describe(module):
    """Each public name's arguments, or None for a constant."""
    body, names = ast.parse(inspect.getsource(module)).body, {}
    if module.__name__ == "common":
        names = {alias.name: None for node in body if isinstance(node, ast.ImportFrom) for alias in node.names}
    for name, node in defined_in(body):
        if name.startswith("_"):
            continue
        value = getattr(module, name)
        is_callable = isinstance(node, ast.FunctionDef | ast.ClassDef)
        names[name] = arguments(value) if is_callable and not is_exception(value) else None
        for member, inner in defined_in(node.body if isinstance(node, ast.ClassDef) else []):
            if (member == "__call__" or not member.startswith("_")) and hasattr(value, member):
                is_method = isinstance(inner, ast.FunctionDef) and callable(getattr(value, member))
                names[f"{name}.{member}"] = arguments(getattr(value, member)) if is_method else None

    flags = (
        [field.name for field in dataclasses.fields(module.Args)]
        if hasattr(module, "train") and "Args" in names
        else []
    )
    return {"names": names, "flags": [f"--{name.replace('_', '-')}" for name in flags if name != "resolved"]}


def is_exception(value):
    return isinstance(value, type) and issubclass(value, BaseException)


def takes(now, then):
    """The old arguments keep their places and defaults, and any new one may be left out."""
    now, then = (text.split(", ") if text else [] for text in (now, then))
    in_place = then[: then.index("*")] if "*" in then else then
    kept = all(new in (old, f"{old}=") for old, new in zip(in_place, now, strict=False))
    none_lost = all(old in now or f"{old}=" in now for old in then)
    return kept and none_lost and all(new in then or new.endswith("=") or new.startswith("*") for new in now)


@pytest.mark.parametrize("release, name, record", MODULES, ids=[f"{release}-{name}" for release, name, _ in MODULES])
def test_names_arguments_and_flags(release, name, record, capsys):
    module = importlib.import_module(name)
    for dotted, then in record["names"].items():
        value = module
        for part in dotted.split("."):
            value = getattr(value, part)
        assert then is None or takes(arguments(value), then), (dotted, arguments(value), then)

    if record["flags"]:
        with pytest.raises(SystemExit):
            importlib.import_module("common").parse_args(module.Args, ["--help"])
        assert set(record["flags"]) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize(
    "now, fine",
    [
        ("a, b=, c=", True),
        ("a=, b=, *, c=", True),
        ("b=, a=", False),
        ("a, b", False),
        ("a, c=, b=", False),
        ("a", False),
    ],
)
def test_the_comparison(now, fine):
    assert takes(now, "a, b=") == fine


if __name__ == "__main__":
    sys.path.insert(0, "")
    files = [
        *Path().glob("*.py"),
        *(path for top in ("common", "folio_envs", "tools") for path in Path(top).rglob("*.py")),
    ]
    dotted = [
        ".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in files if path.stem != "__main__"
    ]
    record = {name: describe(importlib.import_module(name)) for name in sorted(dotted)}
    Path(sys.argv[1]).write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")
