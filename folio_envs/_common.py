"""The project's common/, for the modules that read data, ask experts and score flights. No environment needs it.

Beside a script its name is `common`. Once installed it is `folio_rl.common`, and `common` may be the user's own.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def find() -> ModuleType:
    """The copy that the running script has imported, so that its `except UserError` catches ours."""
    for name in ("common", "folio_rl.common", "tools.common"):
        if hasattr(sys.modules.get(name), "RunArgs"):
            return sys.modules[name]
    spec = importlib.util.find_spec("common")
    is_ours = spec and spec.origin and Path(spec.origin).with_name("replay_files.py").exists()
    return importlib.import_module("common" if is_ours else "folio_rl.common")


if TYPE_CHECKING:
    import common
else:
    common = find()

require = common.require
say = common.say
