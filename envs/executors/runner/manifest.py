"""Reading an export's manifest.json, of any version."""

import json
from pathlib import Path
from typing import Any

from .errors import RefusedError

VERSION = 3
MANIFEST = "manifest.json"


def read_manifest(folder: Path) -> tuple[dict[str, Any], Path]:
    """The manifest, and where its files are: in a draft, while a new export replaces the folder's files."""
    manifest = json.loads((folder / MANIFEST).read_text("utf-8-sig"))
    if manifest["version"] > VERSION:
        raise RefusedError(f"manifest version {manifest['version']} is newer than this script ({VERSION})")
    return _upgraded(manifest), folder / manifest.get("draft", "")


def _upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    # Version 1 does not say whether there is state, and only IR can have it.
    manifest.setdefault("stateful", manifest["stages"][0]["file"].endswith(".xml"))
    for fallback in manifest.setdefault("fallbacks", []):
        if "stage" in fallback:  # before version 3, several models were one file
            fallback["stages"] = [fallback.pop("stage")]
    return manifest
