"""Proof on real devices: a plan counts as faster only if it measures faster, with the same outputs.

`search_and_measure` in placement/api.py calls the steps in order:
1. vetting.py     runs the unsplit model on each runtime, and mends the costs if that shows them wrong.
2. candidates.py  picks the splits that are worth measuring.
3. race.py        checks their outputs (reference.py), and times them in heats beside the unsplit model.
4. verdict.py     times the best afresh (final.py; over a range, ranges.py), and chooses.
"""

from placement.proof.replay import Replay, compile_plan, measure, replay

__all__ = ["Replay", "compile_plan", "measure", "replay"]
