"""What a timing depends on besides the model: the processor and the libraries."""

import platform
from collections.abc import Iterable
from importlib import metadata

from placement.envs.hardware.topology import processor_name, visible_cpus


def describe_machine(libraries: Iterable[str] = ()) -> dict[str, str]:
    described = {
        "processor": processor_name(),
        "cores": str(len(visible_cpus())),
        "system": platform.system(),
    }
    return described | {library: _version(library) for library in sorted(set(libraries))}


def _version(library: str) -> str:
    """Builds for accelerators go by other names, such as onnxruntime-gpu."""
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return (
            ", ".join(map(metadata.version, metadata.packages_distributions().get(library, ()))) or "absent"
        )
