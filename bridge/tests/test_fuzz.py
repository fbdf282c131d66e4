"""Seeded fuzzing of each parser that we wrote, in a process with capped memory and time."""

import subprocess
import sys
from pathlib import Path

import pytest

from fuzzing import TARGETS


@pytest.mark.parametrize("target", TARGETS)
def test_no_input_crashes_or_hangs(target):
    pytest.importorskip("resource")
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzzing.py"), target], capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
