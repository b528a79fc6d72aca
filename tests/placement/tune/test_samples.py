import shutil
from pathlib import Path

import pytest

from placement.tune.jobs.program import load_capture
from placement.tune.jobs.store import CompilerSettings
from placement.tune.runner import TrialRunner
from placement.tune.workers import TuningWorkers
from placement.tune.workload import TuningWorkload
from tests.conftest import SAMPLES

SAMPLE = SAMPLES / "tuning-v1"


def test_the_files_of_version_1_still_open_and_their_programs_still_run(cli, inline):
    words = "--store", SAMPLE / "tuned.jsonl", "--records", SAMPLE / "records", "--json"
    status = cli("tune", "status", *words).json
    (entry,), (program,) = status["entries"], status["programs"]
    assert (entry["settings"]["sizes"], program["calls"], status["adoption"]) == ({"rounds": 60}, 20, 1)
    assert status["seconds_spent"] > 0
    assert "wrong; output 0 differs" in cli("tune", "reproduce", *status["failures"]).out.splitlines()[-1]
    runner = TrialRunner(
        TuningWorkers(), TuningWorkload(load_capture(SAMPLE / "records", program["program"]))
    )
    assert runner.compare([CompilerSettings(**entry["settings"])], 0)[0].ok


@pytest.mark.parametrize(
    ("files", "kind", "status"), [("records/jobs/*", "job record", 0), ("*/trials/*", "trial journal", 2)]
)
def test_a_newer_file_is_refused_by_name(cli, tmp_path, files, kind, status):
    folder = Path(shutil.copytree(SAMPLE, tmp_path / "copy"))
    (path,) = folder.glob(files)
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    outcome = cli("tune", "status", "--store", folder / "tuned.jsonl", "--records", folder / "records")
    assert (outcome.status, f"{path.name}: {kind} version 2 is newer" in outcome.err) == (status, True)
