import os
import re
import time

import psutil

from scripts import gpu_kit
from tests import tiny


def test_every_package_of_the_kit_is_pinned():
    pins = (tiny.ROOT / "constraints.txt").read_text().replace("_", "-")
    assert set(gpu_kit.PACKAGES.split()) <= set(re.findall(r"(.+)==", pins))


def test_only_wheels_that_the_machine_lacks_or_has_too_old_are_installed(tmp_path):
    for name in ("google_tunix-0.0.1", "PyYAML-1.0", "not_installed-1.0", "filelock-999.0"):
        (tmp_path / f"{name}-py3-none-any.whl").touch()
    assert [wheel.name.split("-")[0] for wheel in gpu_kit.missing_wheels(tmp_path)] == ["filelock", "not_installed"]


def test_a_part_that_runs_out_of_time_is_stopped_with_its_children(tmp_path):
    code = "import os, sys, time; pid = os.fork(); pid and open(sys.argv[1], 'w').write(str(pid)); time.sleep(99)"
    assert "STOPPED" in gpu_kit.run_for(3, ["-c", code, tmp_path / "pid"], os.environ)
    child, deadline = int((tmp_path / "pid").read_text()), time.time() + 30
    while psutil.pid_exists(child) and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
        assert time.time() < deadline
    assert gpu_kit.run_for(60, ["-c", "raise SystemExit(3)"], os.environ) == "FAILED"
