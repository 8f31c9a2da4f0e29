import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# In a process of its own, since importing the peers changes torch's global settings.
SCRIPT = """
import dataclasses, json, pathlib, sys
from benchmarks import measure, models, peers
from benchmarks.jobs import Shape
from benchmarks.ours import Ckptd

settings, shape = measure.Settings(pathlib.Path(sys.argv[1]), quick=True, rounds=1), Shape(models.flat, (3, 100))
try:
    table, saved = measure.time_saves("", settings, Ckptd, shape)
    measure.time_restarts(table, settings, Ckptd, shape, saved, "warm")
finally:
    Ckptd.daemon_in(settings.root).find().kill()
peer, (step, digests) = measure.time_saves("", settings, peers.Safetensors, shape)
table.merge(peer)
table.beats(measure.BLOCKED, ["safetensors"], 1e-6)
table.beats(measure.BLOCKED, ["safetensors"], 1e6)
print(json.dumps(dataclasses.asdict(table)))
measure.time_restarts(table, settings, peers.Safetensors, shape, (step, digests | {"2:exp_avg": 0}), "warm")
"""


def test_times_ckptd_beside_a_peer_and_refuses_a_wrong_restart(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert "safetensors did not resume with what it had saved" in result.stderr
    table = json.loads(result.stdout)
    assert {"blocked (ms)", "durable (ms)", "restart, warm (ms)"} <= table["samples"]["ckptd"].keys()
    assert [verdict["met"] for verdict in table["verdicts"]] == [True, False]
