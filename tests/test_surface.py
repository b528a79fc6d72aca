"""What was released stays: a program written against it must keep working."""

import placement as pl
from tests.conftest import ROOT
from tests.surface import current, pinned


def test_nothing_pinned_has_changed_or_gone():
    assert {line for line in pinned() if not line.startswith("json ")} - current() == set()


def test_everything_public_is_pinned():
    assert current() - set(pinned()) == set(), "if these are meant to be public, run: python -m tests.surface"


def test_every_public_name_is_in_the_manual():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in pl.__all__ if f"`{name}`" not in page and f"`{name}(" not in page] == []
