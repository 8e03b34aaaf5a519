"""`gradwire run` puts this folder first on PYTHONPATH, so the script and its workers load this.

It does not import torch, since scripts set variables for torch before they import it. It waits
for that import, and then puts gradwire's class in DDP's place.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _AfterImport:
    """A finder that leaves the finding to the others.

    It also waits for gradwire, whose modules would otherwise be half loaded when torch is done.
    """

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "gradwire"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_replace(module: object) -> None:
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
                load(module)  # type: ignore[arg-type]
                _replace()

            vars(spec.loader)["exec_module"] = load_and_replace
        return spec


def _replace() -> None:
    try:
        replacing = importlib.import_module("gradwire.ddp.replacing")
    except ImportError as error:
        text = f"{sys.executable} runs on torch's own DDP, because it cannot load gradwire"
        print(f"gradwire: {text}: {error}.", file=sys.stderr)
    else:
        replacing.start_run()


def _load_the_hidden_one() -> None:
    """Debian and some clusters have a `sitecustomize` of their own."""
    here = os.path.dirname(__file__)
    rest = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, rest)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# A `.pth` file may have imported torch already.
if "torch" in sys.modules:
    _replace()
else:
    sys.meta_path.insert(0, _AfterImport())
_load_the_hidden_one()
