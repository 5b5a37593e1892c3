import subprocess
import sys

import pytest

from tests.samples import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_killed_runs_end_byte_for_byte_the_same():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/kills.py", "--kills=10"], capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("identical") == 10, done.stdout + done.stderr
