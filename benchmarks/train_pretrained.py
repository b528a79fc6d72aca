"""Train the shipped policy: `hsdag` in Construct-v0, on generated problems only.

    python -m benchmarks.train_pretrained -o placement/learn/pretrained.safetensors

It takes half an hour of one core, and a second start resumes.
`--set encoder=none` trains its twin with no encoder.
"""

import argparse
from pathlib import Path

import placement as pl
from benchmarks.common import RUNS, add_set_option

# The default cost model is the commonest.
REGIMES = ["overlap"] * 5 + ["sequential"] * 2 + ["staged"] * 2 + ["throughput"] * 2
# Small graphs teach the most in a second, so large ones come last.
PHASES = [
    (
        {"ops": (50, 300), "count": 6000},
        {"updates": 32_000, "learning_rate": 2e-3, "entropy": 0.15, "final_entropy": 0.02},
    ),
    ({"ops": (300, 2000)}, {"updates": 1000, "learning_rate": 2e-4, "entropy": 0.02, "final_entropy": 0.02}),
]
# A policy for all graphs should make its typical episode good, where one for a single graph chases its best.
SETTINGS = {"baseline": "batch", "reheat": 1.0, "samples": 16, "passes": 3, "discount": 0.9, "layers": 6}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=RUNS / "pretrained.safetensors")
    parser.add_argument("--effort", type=float, default=1.0, help="scales the number of updates")
    parser.add_argument("--seed", type=int, default=0)
    add_set_option(parser)
    args = parser.parse_args()
    RUNS.mkdir(exist_ok=True)
    policy, records = None, []
    for number, (drawn, settings) in enumerate(PHASES, 1):
        settings = SETTINGS | settings | {"updates": max(1, round(settings["updates"] * args.effort))}
        stem = RUNS / f"{args.output.stem}-{number}"
        files = {"checkpoint": f"{stem}.checkpoint", "curves": f"{stem}.jsonl", "checkpoint_seconds": 30}
        problems = pl.problems(regime=REGIMES, **drawn)
        policy = pl.train(
            problems,
            start=policy,
            seed=args.seed + number,
            processor="cpu",
            **files,
            **settings | dict(args.set),
        )
        records.append(dict(policy.training))
    totals = {key: sum(record[key] for record in records) for key in ("updates", "evaluations", "seconds")}
    policy.training = {**records[-1], **totals, "graphs": [record["graphs"][0] for record in records]}
    policy.save(args.output)
    print(f"Wrote {args.output}, after {totals['evaluations']:,} episodes.")


if __name__ == "__main__":
    main()
