"""A model runs in its own precision, unless its device's `precision` allows a lower one."""

from .errors import RunError
from .stage import Entry

PRECISIONS = ("f32", "tf32", "f16", "bf16")  # from the finest


def allowed_precision(stage: Entry, device: Entry) -> str:
    return max(stage.get("precision") or "f32", device.get("precision") or "f32", key=PRECISIONS.index)


def check_precision(finest: str, stage: Entry, device: Entry) -> None:
    """`finest` is the best that the device can do."""
    if PRECISIONS.index(finest) > PRECISIONS.index(allowed_precision(stage, device)):
        raise RunError(
            f"{device['target']} computes in {finest}, and the model in {stage.get('precision') or 'f32'}; "
            f'to allow that, give the device precision = "{finest}"'
        )
