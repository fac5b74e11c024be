"""Write a script, common/, folio_envs/ and the script's tests into a folder. Nothing there is overwritten.

folio-rl copy dreamer my_project
"""

import sys
from pathlib import Path

from ..cli import parser_for, script_name
from ..loader import HERE, ROOT, SCRIPTS, load
from ..reports.tables import few

PVN = [name for name in SCRIPTS if name.startswith("pvn_")]


def files_for(script: str) -> dict[Path, Path]:
    """Each place in the project, and its source. PVN's later phases share their tests, so they go together."""
    scripts = [script]
    tests = [script]
    if script in PVN[1:]:
        scripts = PVN
        tests = ["pvn_supervised", "pvn_phases"]
    sources = [ROOT / f"{name}.py" for name in scripts]
    sources += [ROOT / "tests" / f"test_{name}.py" for name in tests]
    sources += [*ROOT.glob("common/**/*.py"), ROOT / "LICENSE"]
    sources += [*ROOT.glob("tests/support/*.py"), ROOT / "tests/conftest.py"]

    files = {path.relative_to(ROOT): path for path in sources}
    files[Path("common", "LICENSE")] = files.pop(Path("LICENSE"))  # the project's own is its author's to choose
    return files | {path.relative_to(HERE.parent): path for path in HERE.parent.glob("folio_envs/**/*.py")}


def obstacles(files: dict[Path, Path], folder: Path) -> list[Path]:
    """Other files of the same names, and the user's own `common` or tests, which these would take over."""
    found = [folder / "common.py"] if (folder / "common.py").exists() else []
    for name, mark in (("common", "run.py"), ("tests", "support/probe_envs.py")):
        if not (folder / name / mark).exists():  # so it is not from an earlier copy
            modules = (folder / name).glob("[!.]*.py")  # a killed copy may have left a hidden scratch file
            found += [path for path in modules if path.relative_to(folder) not in files]
    for place, source in files.items():
        target = folder / place
        is_same = target.is_file() and target.read_bytes() == source.read_bytes()
        if (target.exists() or target.is_symlink()) and not is_same:
            found.append(target)
        found += [parent for parent in target.parents if parent.is_file()]
    return sorted(set(found))


def main(argv: list[str]) -> None:
    parser = parser_for("copy", __doc__)
    parser.add_argument("script", type=script_name)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args(argv)

    files = files_for(options.script)
    if found := obstacles(files, options.folder):
        names = few(list(map(str, found)))
        problem = f"Nothing was copied. In the way, as your own or from another version: {names}."
        sys.exit(f"{problem}\nName a new folder, such as one inside this one.")

    missing = {place: source for place, source in files.items() if not (options.folder / place).exists()}
    try:
        for place, source in missing.items():
            with load("common").write_atomically(options.folder / place) as scratch:
                scratch.write_bytes(source.read_bytes())
    except OSError as error:
        sys.exit(f"Cannot copy to {options.folder}: {error.strerror}. Name another folder.")
    print(f"Wrote {len(missing)} files to {options.folder}. There, run `python {options.script}.py` or `pytest tests`.")
