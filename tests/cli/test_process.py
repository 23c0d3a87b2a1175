import json
import re
import signal
import subprocess
import sys

import eigengossip as eg

COMMAND = [sys.executable, "-m", "eigengossip"]


def imported_by(*words):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_analyze_imports_nothing_heavy():
    imported = imported_by("analyze", "ring:64")
    assert "numpy" in imported
    assert not imported & {"numba", "matplotlib", "sklearn", "networkx", "torch", "scipy.optimize"}


def test_the_version_needs_no_numpy():
    assert "numpy" not in imported_by("--version")


def test_ctrl_c_stops_a_sweep_and_keeps_its_finished_runs(tmp_path):
    flags = f"--model quadratic --rounds 50 --step-size 0.1 --seeds 5000 --json -o {tmp_path}"
    with subprocess.Popen(
        [*COMMAND, "simulate", "ring:8", *flags.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if re.match(r"Training: [1-9]", line))
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=300)
    assert process.returncode == 130
    assert "Traceback" not in err
    assert 40 < json.loads(out)[0]["seeds"] == len(eg.load_sweep(tmp_path).runs) < 5000
    assert (tmp_path / "curves.png").exists()
