"""Replacing an earlier report's files, and nobody else's."""

import hashlib
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from ..loader import load

CHECKSUMS = ".folio-report"  # beside the report: a SHA-256 for each file that it wrote
TABLES = ("table.md", "table.tex", "table.csv")
FIGURES = ("steps.png", "steps.pdf", "seconds.png", "seconds.pdf")
ACROSS_TASKS = (
    *(f"{stem}.{suffix}" for stem in ("aggregate", "improvement") for suffix in ("md", "tex", "csv", "png", "pdf")),
    *(f"profile.{suffix}" for suffix in ("csv", "png", "pdf")),
)
HEADER = re.compile(rb"seeds.* IQM.*95\\?% low.*95\\?% high.*median seconds")


def checksum(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if (record := path.with_name(CHECKSUMS)).exists():
        return checksum(path.read_bytes()) in record.read_bytes().split()

    # Version 0.1 kept no checksums. Its report is known by the header of its three tables.
    is_report = all(table.is_file() and HEADER.search(table.read_bytes()) for table in map(path.with_name, TABLES))
    return is_report and (path.name in TABLES or (path.name in FIGURES and b"Matplotlib" in path.read_bytes()))


def publish(out: Path, files: dict[str, bytes], outdated: Iterable[str] = ()) -> None:
    """Write `files`, and remove those of `outdated` that a report wrote. On a full disk, the old report stays whole."""
    present = [name for name in (*TABLES, *FIGURES, *ACROSS_TASKS) if is_ours(out / name)]
    others = [name for name in files if name not in present and ((out / name).exists() or (out / name).is_symlink())]
    if others:
        problem = f"{out} holds {', '.join(others)}, which no report wrote or which you have edited."
        sys.exit(f"{problem}\nNothing was written. Choose another --out, or move your files.")

    # The old checksums stay for one more report, in case this one is killed between two renames.
    known = [*files.values(), *((out / name).read_bytes() for name in present)]
    with ExitStack() as renames:  # in reverse order, once every file is written
        for name, contents in (files | {CHECKSUMS: b"\n".join(map(checksum, known))}).items():
            renames.enter_context(load("common").write_atomically(out / name)).write_bytes(contents)
    for name in set(outdated).intersection(present):
        (out / name).unlink()
