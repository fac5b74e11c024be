"""The code and data that a run depends on, and their digests."""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# Where the standard library, installed packages and this package lie. Their imports are not followed.
COMMON = str(Path(__file__).parent)
LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), COMMON]


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_library(path: Path) -> bool:
    in_a_package_folder = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_a_package_folder or any(path.is_relative_to(Path(folder).resolve()) for folder in LIBRARIES)


def with_own_imports(files: Iterable[Path]) -> list[Path]:
    """These files, and the user's own modules that they import, directly or not.

    They are found by reading the source, so the answer does not depend on what else this process has imported.
    """
    found = list(dict.fromkeys(path.resolve() for path in files))
    for path in found:  # which grows on the way
        if path.suffix == ".py" and not is_library(path):
            for module in imported_by(path):
                if module not in found and not is_library(module):
                    found.append(module)
    return found


def imported_by(path: Path) -> Iterator[Path]:
    top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # in a module that is never in fact imported
        return

    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from files_along(alias.name, top)
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if 0 < node.level <= len(path.parents) else top
            for alias in node.names:  # each may be a module
                yield from files_along(f"{node.module}.{alias.name}" if node.module else alias.name, start)


def files_along(name: str, folder: Path) -> Iterator[Path]:
    """For a.b.c: the files of a, a.b and a.b.c, as far as they are modules. Nothing is imported."""
    first, *rest = name.split(".")
    spec: ModuleSpec | None = PathFinder.find_spec(first, [str(folder)])
    if not (spec and spec.has_location) and first not in sys.stdlib_module_names:
        with suppress(ImportError, ValueError):  # elsewhere on the path, or an editable install
            spec = importlib.util.find_spec(first) or spec

    while spec:
        if spec.has_location and spec.origin:
            yield Path(spec.origin).resolve()
        places = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(rest.pop(0), places) if rest else None
