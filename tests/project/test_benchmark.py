import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# In a process of its own, since importing the peers changes torch's global settings.
SCRIPT = """
import dataclasses, json, pathlib, sys
from benchmarks import measure, models, peers
from benchmarks.jobs import Job
from benchmarks.ours import Ckptd, stop_all

class Lossy(peers.Safetensors):
    name = "lossy"

    def load(self, step):
        super().load(step)
        next(iter(self.job.optimizer.state.values()))["exp_avg"][-1] = 0

def compare(*kinds):
    return measure.compare("", settings, kinds, lambda: Job(models.flat(3, 100)), caches=["warm"], limits=False)

settings = measure.Settings(pathlib.Path(sys.argv[1]), quick=True, rounds=2)
try:
    table = compare(Ckptd, peers.TorchSave)
finally:
    stop_all(settings.root)
table.beats(measure.WARM, ["torch.save"], 1e-6)
table.beats(measure.WARM, ["torch.save"], 1e6)
print(json.dumps(dataclasses.asdict(table)))
compare(Lossy)
"""


def test_times_ckptd_beside_a_peer_and_refuses_a_wrong_resume(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert "lossy did not resume with what it had saved" in result.stderr
    table = json.loads(result.stdout)
    for who in "ckptd", "torch.save":
        for metric in "blocked (ms)", "durable (ms)", "resume, warm (ms)":
            assert len(table["samples"][who][metric]) == 2
    assert [verdict["met"] for verdict in table["verdicts"]] == [True, False]
