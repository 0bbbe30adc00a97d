"""Running training_jobs/losing.py, and insisting on what launch has to find in each of its cases."""

import json

from harness import ROOT, wait_until

LOSING = ROOT / "tests/support/training_jobs/losing.py"
# By case: the kind, the ranks (None for all), and the mark on the line.
EXPECTED = {
    "slow-workers": ("waits-for-data", None, "waits-for-data"),
    "spawned-workers": ("waits-for-data", None, "waits-for-data"),
    "short-epochs": ("waits-for-data", None, "a loader"),
    "slow-rank": ("slow-rank", [1], "slow-rank"),
    "one-slow-worker": ("slow-rank", [1], "waits-for-data"),
    "slow-checkpoints": ("slow-checkpoints", [0], "slow-checkpoints"),
    "inline-checkpoints": ("slow-checkpoints", [0], "an upload"),
    "healthy": None,
}
LONG_ENOUGH = 22  # seconds of training, after which every rule has had its look


def line_of(mark):
    return next(n for n, line in enumerate(LOSING.read_text().splitlines(), 1) if line.endswith(f"the line of {mark}"))


def run(place, case, *options, ranks=3):
    """Run a case until its finding has come, and any other would have too. Return the job that has ended."""

    def has_trained_long_enough():
        progress = json.loads(place.command("report", "--json").out)["progress"]
        return progress["seconds"]["training"] > LONG_ENOUGH

    options = options or ("--nproc-per-node", ranks)
    job = place.start("--preload", "torch,torch._dynamo", "--verbose", *options, LOSING, case).sees("settled")
    if EXPECTED[case]:
        job.sees(f"finding   {EXPECTED[case][0]}")
    wait_until(has_trained_long_enough, "enough training", costly=True)
    (place / "enough").touch()
    report = job.ends().report
    found = [(each["kind"], each["ranks"], each["at"].partition(" ")[0]) for each in report["findings"]]
    kind, named, mark = EXPECTED[case] or (None, None, None)
    everyone = list(range(len(report["ranks"])))
    assert found == ([(kind, named or everyone, f"losing.py:{line_of(mark)}")] if kind else []), report["findings"]
    assert "a probe failed" not in job.err, job
    return job
