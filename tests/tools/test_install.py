"""The package in a new virtual environment outside the checkout, and scripts copied out of it."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from scripts import DAGGER, PHASES, PVN, PVN_SUREAL, ROOT, SCRIPTS, assert_same_run

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of one commit."""
    folder = tmp_path_factory.mktemp("source") / "folio-rl"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "runs", "build", "__pycache__", "*.egg-info"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture
def install(isolated, tmp_path, monkeypatch):
    """Into a new environment that borrows this one's dependencies, and is then the first on the path."""

    def install(requirement):
        venv.create(tmp_path / "venv")
        (packages,) = tmp_path.glob("venv/lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", requirement)
        monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)

    return install


EVERY_SCRIPT = """
import json, sys
from folio_rl.loader import ROOT, SCRIPTS, load, parse
commands = json.loads(sys.argv[1])
assert commands.keys() == SCRIPTS.keys() and "site-packages" in ROOT.parts
for name, argv in commands.items():
    assert load(name).train(parse(name, argv))["steps"] >= 60, name
"""


def run_every_script():
    """From the installed package, in one process."""
    commands = {script.name: script.argv(f"--run-dir {script.name}") for script in (*SCRIPTS, PVN)}
    commands |= {script.name: script.argv(f"--init {PVN.name}/last.pt") for script in PHASES}
    run("python", "-c", EVERY_SCRIPT, json.dumps(commands))


def test_the_wheel_works_beside_the_users_packages(source, install):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", source)
    (wheel,) = Path("dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"folio_rl", "folio_envs"}
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("folio_envs/**/*.py")} <= set(names)
    install(wheel)
    run_every_script()

    files = {
        "common/__init__.py": "",
        "common/files.py": "LENGTH = 7",
        "envs/__init__.py": "import gymnasium\ngymnasium.register('Mine-v0', 'envs.mine:make')",
        "envs/mine.py": "import probe_envs\ndef make():\n from common.files import LENGTH\n"
        " return probe_envs.Probe(length=LENGTH)",
        "reader.py": "import common.files\nfrom folio_envs import data\nfrom folio_rl import common as ours, gail\n"
        "try:\n gail.train(gail.Args(dataset='nothing.npz'))\n"
        "except ours.UserError as error:\n print(error, data.read)",
        "program.py": "import common.files\nfrom folio_rl import dagger\nfrom folio_rl.dagger import Args\n"
        "assert dagger.train(Args(evaluate='launched/last.pt'))['steps'] == 60 and common.files.LENGTH",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    run("folio-rl", "dagger", *DAGGER.argv("--env envs:Mine-v0 --run-dir launched --export"))
    run("python", "program.py")
    assert "nothing.npz is missing" in run("python", "reader.py")
    DAGGER.train()
    assert_same_run("run", "launched")

    run("folio-rl", "pvn_sureal", *PVN_SUREAL.argv(f"--init {PVN.name}/last.pt --parallel"))

    run("folio-rl", "copy", "gail", "copied")
    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "gail.py", "--total-timesteps", "50", "--eval-episodes", "1", cwd="copied", env=bare)
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", "-m", "not slow", "tests", cwd="copied", env=bare)


def test_the_walk_through_from_a_git_address(source, install):
    install(f"folio-rl[sweep] @ git+file://localhost{source}")  # an older pip insists on a host
    run_every_script()
    environment = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-environment.md").read_text(), re.DOTALL)[1]
    Path("my_module.py").write_text(environment)

    page = (ROOT / "docs/experiments.md").read_text().split("## From an environment to a figure")[1]
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    output = run("bash", "-ec", re.sub(r"--total-timesteps \d+", "--total-timesteps 100", commands))
    assert "6 of 6 runs finished" in output and len(Path("figures/table.csv").read_text().splitlines()) == 3
    assert Path("figures/steps.pdf").exists()
