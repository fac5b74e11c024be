"""An MkDocs hook that renders the ```math blocks with KaTeX while the site is built, so a bad equation fails it."""

import re
import subprocess
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

KATEX = Path(__file__).resolve().parents[2] / "build/node_modules/katex"  # where `make docs` installs it
RENDER = "require(process.argv[1]).renderToString(fs.readFileSync(0, 'utf8'), {displayMode: true})"


def render(block: re.Match[str]) -> str:
    done = subprocess.run(["node", "-p", RENDER, KATEX], input=block[1], capture_output=True, encoding="utf-8")
    if done.returncode:
        raise PluginError(f"KaTeX cannot render\n{block[1]}{done.stderr}")
    return f'<div class="equation" data-search-exclude>{done.stdout.strip()}</div>'


def on_files(files: Files, config: Any) -> Files:
    built = KATEX / "dist"
    for path in (built / "katex.min.css", *built.glob("fonts/*.woff2")):
        files.append(File.generated(config, f"katex/{path.relative_to(built).as_posix()}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"^```math\n(.*?)^```$", render, markdown, flags=re.MULTILINE | re.DOTALL)
