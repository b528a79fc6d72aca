"""A plan's results hold only for the plan that they were taken on. This ties them to it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

EDITED = "edited"  # lists the parts of the plan that have changed, in place of the figures
SETTINGS = "language_model"  # the options that a language model was loaded with, which outlive an edit
DATA_SIZES = "data_sizes"  # the sizes that example inputs gave to tensors, which also do
_DIGESTS = "taken_on"  # only in a file

PARTS = ("stages", "fallbacks", "rewrites", "shapes", "objective", "cluster", "fingerprint")
_EDITS = (*PARTS, "inputs")


class Results(dict[str, Any]):
    """Figures that remember their plan, so that a changed copy of it does not inherit them."""

    parts: Mapping[str, Any] | None = None
    is_certain = True  # False if they come from a file that does not say which plan they are of


def tied(results: Mapping[str, Any], parts: Mapping[str, Any]) -> Results:
    """The results for a plan with these parts. Those that know no plan yet become this one's."""
    before = getattr(results, "parts", None) or parts
    changed = [part for part in PARTS if before[part] != parts[part]]
    found = after_edit(results, changed) if changed else untied(results)
    found.parts = parts
    return found


def untied(results: Mapping[str, Any]) -> Results:
    """A copy for a plan that is written differently and runs alike."""
    copy = Results(results)
    copy.is_certain = getattr(results, "is_certain", True)
    return copy


def after_edit(results: Mapping[str, Any], changed: Sequence[str]) -> Results:
    kept = Results({key: value for key, value in results.items() if key in (SETTINGS, DATA_SIZES)})
    if len(kept) < len(results):
        kept[EDITED] = [part for part in _EDITS if part in changed or part in edits_of(results)]
    return kept


def edits_of(results: Mapping[str, Any]) -> list[str]:
    listed = results.get(EDITED)
    return [part for part in _EDITS if isinstance(listed, list) and part in listed]


def _digests(document: Mapping[str, Any]) -> dict[str, str]:
    """Of the file's own values, so that they hold however a later release reads them."""

    def digest(value: Any) -> str:
        # Whole numbers count as floats, since editors and other languages write 2.0 as 2.
        plain = json.loads(json.dumps(value or None), parse_int=float)
        return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12]

    return {part: digest(document.get(part)) for part in PARTS}


def results_to_save(results: Mapping[str, Any], document: Mapping[str, Any]) -> dict[str, Any]:
    """`document` is the rest of the plan's file."""
    is_certain = results and getattr(results, "is_certain", True)
    return {**results, _DIGESTS: _digests(document)} if is_certain else dict(results)


def read_results(document: Mapping[str, Any]) -> Results:
    """Those of a plan file whose other keys are known to be well formed."""
    results = Results(document.get("results") or {})
    if isinstance(saved := results.pop(_DIGESTS, None), dict):
        changed = [part for part, digest in _digests(document).items() if saved.get(part) != digest]
    else:
        changed, results.is_certain = list(_contradicted(results, document)), False
    return after_edit(results, changed) if changed else results


def _contradicted(results: Mapping[str, Any], document: Mapping[str, Any]) -> Iterator[str]:
    """In a file with no digests, the parts that do not fit what its measurements say of the plan."""

    def rows(key: str) -> list[dict[str, Any]]:
        listed = results.get(key)
        return [row for row in listed if isinstance(row, dict)] if isinstance(listed, list) else []

    label, predicted = _label(document), results.get("predicted_seconds")
    # The plan is one of the trials, and has that trial's prediction.
    own = [row for row in rows("trials") if row.get("predicted_seconds") == predicted] or rows("trials")
    if own and label not in [row.get("plan") for row in own]:
        yield "stages"
    if sizes := rows("sizes"):
        runs_as = [label, *(f"unsplit on {each['device']}" for each in document.get("fallbacks") or ())]
        if any(row.get("plan") not in runs_as for row in sizes):
            yield "fallbacks"
        ranges = {name: x for name, x in (document.get("shapes") or {}).items() if isinstance(x, list)}
        ends = [{name: x[end] for name, x in ranges.items()} for end in (0, 1)]
        if any(end not in [row.get("sizes") for row in sizes] for end in ends):
            yield "shapes"


def _label(document: Mapping[str, Any]) -> str:
    """What the trials in a file with no digests call its plan."""
    stages = [stage for stage in document["stages"] if stage["ops"]]
    devices = ", ".join(dict.fromkeys(stage["device"] for stage in stages))
    if isinstance(shares := (document.get("rewrites") or [{}])[-1].get("shares"), list):
        return f"{len(shares)} shards on {devices}"
    return f"unsplit on {devices}" if len(stages) == 1 else f"{len(stages)} stages on {devices}"
