"""Jobs under torchrun, and their comparison with one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmexp import load_model
from tests.samples import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, nodes=1, fault=None):
    """Two processes. Gives each node's exit code, and all that was printed."""
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={nodes}",
        f"--nproc-per-node={2 // nodes}",
    ]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "FAULT": fault or ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    plugins = ["plugins=[tests.training.faults]"] if fault else []
    with Path("log").open("w") as log:
        jobs = [
            subprocess.Popen(
                [*launcher, f"--node-rank={node}", ROOT / "train.py", *arguments, *plugins],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for node in range(nodes)
        ]
        try:
            return [job.wait(timeout=900) for job in jobs], Path("log").read_text()
        finally:
            for job in jobs:
                job.terminate()


def assert_same(folder, alone):
    result = json.loads((Path(folder) / "result.json").read_text())
    for key in ("val_loss", "train_loss", "tokens", "parameters"):
        assert result[key] == pytest.approx(alone.result[key], abs=1e-3), key
    rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    assert [row.get("grad_norm", 0) for row in rows] == pytest.approx(
        [row.get("grad_norm", 0) for row in alone.metrics], rel=1e-2
    )
    x = torch.arange(40)[None]
    torch.testing.assert_close(
        load_model(Path(folder) / "final")(x).logits,
        load_model(alone.folder / "final")(x).logits,
        atol=2e-2,
        rtol=0,
    )


@pytest.fixture
def job(text_args):
    return [*text_args, "max_steps=20", "eval_interval=5"]
