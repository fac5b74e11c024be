"""What a report's figures have in common."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

plain_text = rc_context({"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42})  # a decorator


def style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def add_legend(axes: Axes, labels: list[str]) -> None:
    """Below it, with a label for each line. Left to find them itself, Matplotlib drops any that begins with _."""
    axes.legend(axes.lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False, fontsize="small")


def as_files(figure: Figure, stem: str) -> dict[str, bytes]:
    """The PNG and the PDF, by their file names."""
    files = {}
    for kind in ("png", "pdf"):
        contents = io.BytesIO()
        figure.savefig(contents, format=kind, dpi=150, bbox_inches="tight")
        files[f"{stem}.{kind}"] = contents.getvalue()
    return files
