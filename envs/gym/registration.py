"""The environments' ids. They are registered once Gymnasium is imported, which is too slow to force."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

HOME = "placement.envs.gym"
ENVIRONMENTS = {
    "placement/Construct-v0": ("construct.env:ConstructEnv", "construct.env:ConstructVectorEnv"),
    "placement/OneShot-v1": ("one_shot:OneShotEnv", "one_shot:OneShotVectorEnv"),
    "placement/Refine-v1": ("refine:RefineEnv", "refine:RefineVectorEnv"),
    "placement/Schedule-v0": ("schedule:ScheduleEnv", "schedule:ScheduleVectorEnv"),
}


def _register(gymnasium: ModuleType) -> None:
    for name, (single, vector) in ENVIRONMENTS.items():
        if name not in gymnasium.registry:
            gymnasium.register(name, f"{HOME}.{single}", vector_entry_point=f"{HOME}.{vector}")


class _AfterGymnasium:
    """An import hook that finds nothing itself, and leaves once Gymnasium has loaded."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "gymnasium" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                _register(module)
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

            spec.loader.exec_module = load_and_register
        return spec


def register_environments() -> None:
    if "gymnasium" in sys.modules:
        _register(sys.modules["gymnasium"])
    else:
        sys.meta_path.insert(0, _AfterGymnasium())
