import subprocess
import sys

from tests.samples import ROOT


def test_killed_runs_end_byte_for_byte_the_same():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/kills.py", "--kills=8"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("identical") == 4, done.stdout + done.stderr
