"""The suite itself: a fresh clone can collect it, and CI leaves none of it out."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.slow


def collect(marks, **environment):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qq", "-m", marks]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_every_file_is_collected_without_the_test_data(tmp_path):
    done = collect("", DELEGATE_TEST_DATA=str(tmp_path), DELEGATE_REQUIRE_TEST_DATA="")
    assert done.returncode == pytest.ExitCode.OK, done.stdout
    assert "SKIPPED" not in done.stdout


def test_each_test_is_in_a_target_that_ci_runs():
    makefile, selections = (ROOT / "Makefile").read_text(), []
    for target in ("test", "test-slow"):
        assert f"make {target}" in (ROOT / ".ci" / "run").read_text().splitlines()
        selections.append(re.search(rf'(?m)^{target}:.*\n.* -m "?([^"\n]+)', makefile)[1])
    done = collect(" and ".join(f"not ({marks})" for marks in selections))
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, done.stdout
