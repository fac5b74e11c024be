"""An MkDocs hook that brings in what the pages refer to outside docs/: the README, linked files, and functions.

A line of the form "Source: [`name`](../script.py), ..." is a link in plain Markdown, and the code itself on the site.
"""

import ast
import os
import re
import textwrap
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")  # the file that a link or an image names
SOURCE_LINE = re.compile(r"^Source: \[`.*", re.MULTILINE)
FUNCTION_LINK = re.compile(r'href="repository/(\w+\.py)\.html"><code>(?!\1)([\w.]+)</code>')  # in a built page
LANGUAGES = {".py": "python", ".toml": "toml", ".yml": "yaml", ".cff": "yaml"}


def address(path: Path) -> str:
    """A file's place in the site."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS) and path.suffix != ".py":
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def lines_of(path: Path, name: str) -> tuple[int, int]:
    """The first and the last of a top-level function or class, or of Class.method."""
    node: Any = ast.parse(path.read_text(encoding="utf-8"))
    for part in name.split("."):
        node = next((child for child in node.body if getattr(child, "name", None) == part), None)
        if node is None:
            raise PluginError(f"A page names {name}, which {path.name} does not define.")
    return min(part.lineno for part in (node, *node.decorator_list)), node.end_lineno


def definition(path: Path, name: str) -> str:
    """As a code block with its own line numbers."""
    first, last = lines_of(path, name)
    code = textwrap.dedent("\n".join(path.read_text(encoding="utf-8").splitlines()[first - 1 : last]))
    return f'```python title="{path.name}: {name}" linenums="{first}"\n{code}\n```'


def as_page(path: Path, linked: list[Path]) -> str:
    """The file as Markdown. Those that it links to are appended to `linked`."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".md":
        heading = f"---\nsearch: {{exclude: true}}\nhide: [toc]\n---\n# `{path.relative_to(ROOT).as_posix()}`"
        return f'{heading}\n\n````{LANGUAGES.get(path.suffix, "text")} linenums="1"\n{text}\n````'

    def include(line: re.Match[str]) -> str:
        named = re.findall(r"\[`([\w.]+)`\]\(([^)]+)\)", line[0])
        return "\n\n".join(definition(path.parent / file, name) for name, file in named)

    def relink(link: re.Match[str]) -> str:
        target = (path.parent / link[0]).resolve()
        if not target.is_file():
            return link[0]  # MkDocs reports it, unless it is code that only looks like a link
        linked.append(target)
        return Path(os.path.relpath(address(target), Path(address(path)).parent)).as_posix()

    return LINK.sub(relink, SOURCE_LINE.sub(include, text))


def on_files(files: Files, config: Any) -> Files:
    waiting = [ROOT / "README.md", *DOCS.glob("*.md")]
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done or not address(path).endswith(".md"):
            continue
        done.add(path)
        if plain := files.get_file_from_path(address(path)):
            files.remove(plain)
        files.append(File.generated(config, address(path), content=as_page(path, waiting)))
    return files


def on_page_content(html: str, **_: Any) -> str:
    """A link to a script whose text is one of its functions leads to that function's line."""

    def to_line(link: re.Match[str]) -> str:
        first, _ = lines_of(ROOT / link[1], link[2])
        return link[0].replace('.html"', f'.html#L-0-{first}"')

    return FUNCTION_LINK.sub(to_line, html)
