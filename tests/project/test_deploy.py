"""What can be checked of deploy/ without Docker, systemd, Kubernetes or Slurm."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ckptd.daemon.server import DRAIN
from ckptd.system.units import parse_duration, parse_size
from ckptd_client import load
from support.jobs import Job, eventually, run_alone

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_stop_timeouts_exceed_the_drain_and_memory_limits_the_budget():
    def setting(text, name):
        return parse_duration(re.search(rf"^[^#\n]*{name}[= ](\w+)", text, re.MULTILINE)[1])

    unit, batch = (DEPLOY / "ckptd.service").read_text(), (DEPLOY / "train.sbatch").read_text()
    assert setting(unit, "TimeoutStopSec") > setting(unit, "CKPTD_DRAIN")
    assert int(re.search(r"USR1@(\d+)", batch)[1]) > setting(batch, "shutdown-timeout") > setting(batch, "CKPTD_DRAIN")
    assert int(re.search(r"docker stop --timeout (\d+)", (DEPLOY / "Dockerfile").read_text())[1]) > DRAIN

    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["ckptd"]
    assert parse_duration(service["stop_grace_period"]) > parse_duration(service["environment"]["CKPTD_DRAIN"])
    assert parse_size(service["mem_limit"]) > parse_size(service["environment"]["CKPTD_BUDGET"])

    pod = yaml.safe_load((DEPLOY / "kubernetes/daemonset.yaml").read_text())["spec"]["template"]["spec"]
    (daemon,) = pod["containers"]
    settings = {entry["name"]: entry["value"] for entry in daemon["env"]}
    assert pod["terminationGracePeriodSeconds"] > parse_duration(settings["CKPTD_DRAIN"])
    assert parse_size(daemon["resources"]["limits"]["memory"]) > parse_size(settings["CKPTD_BUDGET"])

    _, job = yaml.safe_load_all((DEPLOY / "kubernetes/job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > setting(" ".join(pod["containers"][0]["command"]), "shutdown-timeout")
    assert int(settings["CKPTD_GROUP"]) in pod["securityContext"]["supplementalGroups"]


def test_the_daemons_port_and_scratch_are_those_that_the_cluster_provides():
    daemons = yaml.safe_load((DEPLOY / "kubernetes/daemonset.yaml").read_text())["spec"]["template"]
    policy = yaml.safe_load((DEPLOY / "kubernetes/network-policy.yaml").read_text())["spec"]
    (daemon,), (owner,) = daemons["spec"]["containers"], daemons["spec"]["initContainers"]
    settings = {entry["name"]: entry["value"] for entry in daemon["env"]}
    ports = {port["name"]: port["containerPort"] for port in daemon["ports"]}
    sources = {ports[port["port"]]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]}
    assert policy["podSelector"] == {"matchLabels": daemons["metadata"]["labels"]}
    assert sources.keys() == set(ports.values())
    assert sources[int(settings["CKPTD_PORT"])] == [{"podSelector": policy["podSelector"]}]
    assert settings["CKPTD_SCRATCH"] in {mount["mountPath"] for mount in daemon["volumeMounts"]} & {*owner["command"]}


def test_the_image_is_built_from_what_the_builder_is_sent_and_runs_as_a_user():
    recipe = (DEPLOY / "Dockerfile").read_text()
    copied = set(re.findall(r"^COPY ([^-]\S*) ", recipe, re.MULTILINE))
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in copied)
    assert all("\nUSER 10001" in stage for stage in recipe.split("\nFROM ") if "\nCMD " in stage)


SLURM = {
    "scontrol": 'if [ "$1" = show ]; then printf "node1\\nnode2\\n"; else echo "$@" >> calls; fi',
    "scancel": 'kill -USR1 "$(cat step)"',
    "srun": """trap 'sleep 0.2; echo saved >> calls; exit 1' USR1 TERM
        echo "$@" > command; echo $$ > step.new; mv step.new step
        while [ ! -e finish ]; do sleep 0.02; done; exit "$(cat finish)" """,
}


@pytest.mark.parametrize(
    ("ending", "calls", "code"),
    [("time", "saved\nrequeue 7\n", 0), ("preempted", "saved\n", 1), ("0", "", 0), ("3", "", 3)],
)
def test_the_slurm_script_requeues_only_when_out_of_time_and_after_the_save(tmp_path, ending, calls, code):
    for name, script in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    settings = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2", "CKPTD_STORE": "s"}
    settings["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    batch = subprocess.Popen(["bash", DEPLOY / "train.sbatch", "train.py"], cwd=tmp_path, env=settings)
    eventually((tmp_path / "step").exists)
    if ending == "time":
        batch.send_signal(signal.SIGUSR1)
    elif ending == "preempted":
        batch.terminate()
        os.kill(int((tmp_path / "step").read_text()), signal.SIGTERM)
    else:
        (tmp_path / "finish.new").write_text(ending)
        (tmp_path / "finish.new").rename(tmp_path / "finish")
    assert batch.wait(60) == code
    assert (tmp_path / "calls").read_text() == calls
    assert "--rdzv-endpoint=node1:29500" in (tmp_path / "command").read_text()


def _example(_, steps):
    sys.path.append(str(DEPLOY))
    from train import train

    return train(steps)


def test_the_example_job_saves_when_it_is_told_to_stop_and_resumes(store, monkeypatch):
    monkeypatch.setenv("CKPTD_STORE", store)
    with Job(_example, None, 10**9) as job:
        eventually(lambda: list(Path(store).glob("example/*/zarr.json")))
        job.processes[0].terminate()
        assert job.results() == [False]
    step = int(load("example")["optimizer"]["state"][0]["step"])
    assert run_alone(_example, step + 3) is True
    assert load(f"example@{step + 3}")["optimizer"]["state"][0]["step"] == step + 3
