"""The light client installs this as `warptune.py`, which loads the folder `_warptune_client` under its own name.

Python prefers a package to a module beside it. So where the whole of warptune is installed too, that is imported.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "warptune":
    spec = importlib.util.spec_from_file_location(__name__, Path(__file__).parent / "_warptune_client/__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[__name__] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[__name__])
