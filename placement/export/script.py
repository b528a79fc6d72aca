"""Runs a placed model. It needs NumPy and the runtimes that manifest.json names.

    from placed_model import PlacedModel

    with PlacedModel() as model:
        outputs = model({"input name": array})

Or, to time it:  python placed_model.py [INPUTS.npz [OUTPUTS.npz]]
"""

import importlib
import importlib.util
import sys
from pathlib import Path

# The folder beside this file that holds the code. Its name has a hash, so exports of two releases can
# serve in one process.
RUNNER = "runner"

if RUNNER not in sys.modules:
    _spec = importlib.util.spec_from_file_location(RUNNER, Path(__file__).parent / RUNNER / "__init__.py")
    assert _spec is not None and _spec.loader is not None
    sys.modules[RUNNER] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[RUNNER])

compile_hetero = importlib.import_module(f"{RUNNER}.openvino_stage").compile_hetero


class PlacedModel(importlib.import_module(f"{RUNNER}.exported").ExportedModel):  # type: ignore[misc]
    FOLDER = Path(__file__).absolute().parent


if __name__ == "__main__":
    importlib.import_module(f"{RUNNER}.command_line").main(PlacedModel)
