"""Proof on real devices: a plan counts as faster only if it measures faster, with the same outputs."""

from placement.proof.contest import prove
from placement.proof.replay import Replay, compile_plan, measure, replay

__all__ = ["Replay", "compile_plan", "measure", "prove", "replay"]
