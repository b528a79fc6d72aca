"""Store entries made by hand, for tests that are not about the search."""

import jax

from placement.tune.jobs.identity import target_of
from placement.tune.jobs.store import CompilerSettings, Entry, Evidence

EVIDENCE = Evidence(1.25, 1.2, 0.005, 0.004, 100, 3, 0.0, "2026-12-25")


def here():
    return target_of(jax.devices()[0])


def entry_for(capture, flags=None, sizes=None, **changes):
    program = capture.program
    variant = program.variant(sizes or {}).fingerprint
    fields = {"hardware": here().hardware, "compiler": here().compiler, "variant": variant, **changes}
    settings = CompilerSettings(flags or {}, sizes or {})
    return Entry(
        name=program.name, program=program.fingerprint, settings=settings, evidence=EVIDENCE, **fields
    )
