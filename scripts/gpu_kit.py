"""Runs the GPU tests and the GPU benchmark on a machine that has no network.

  python scripts/gpu_kit.py pack    here: downloads wheels into .gpu-kit/, which git ignores
  python scripts/gpu_kit.py run     there, in a copy of the checkout with that folder: all within ten minutes

The machine must have CUDA builds of JAX and torch, with flax, optax, tensorstore, transformers, peft, pyarrow,
jaxtyping, hypothesis and pytest-xdist. The kit holds what such a machine lacks, and installs it in a temporary folder.
"""

import argparse
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from sysconfig import get_python_version

from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / ".gpu-kit"
# What training imports. Tunix's full list of requirements is many times larger.
PACKAGES = """
annotated-types array-record chardet clu einshape fastapi filelock gguf google-metrax google-tunix grain immutabledict
importlib-resources ml-collections omegaconf orbax-checkpoint perfetto portpicker pydantic pydantic-core qwix starlette
tenacity tensorboardX typeguard typing-inspection uvicorn
"""
# Each release of tokamax works with only one of these versions of JAX. The later one imports a profiler.
TOKAMAX_BY_JAX = {"0.10": "tokamax==0.0.12", "0.11": "tokamax==0.0.14 xprof==2.24.4 fire termcolor"}
TESTS = ["tests/models/test_gpu.py", "tests/models/test_families.py", "tests/training/test_parity.py"]


def pack(options: argparse.Namespace) -> int:
    shutil.rmtree(KIT, ignore_errors=True)
    # pip matches a platform's glibc version exactly, so each is named.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 36))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={KIT}"]
    command += [f"--python-version={options.python_version}", *(f"--platform={tag}_{options.machine}" for tag in tags)]
    pinned = [f"--constraint={ROOT / 'constraints.txt'}", *PACKAGES.split(), *options.also]
    for packages in (pinned, TOKAMAX_BY_JAX[options.jax_version].split()):
        if code := subprocess.run([*command, *packages]).returncode:
            return code
    sizes = [wheel.stat().st_size for wheel in KIT.iterdir()]
    print(f"{KIT} holds {len(sizes)} wheels for Python {options.python_version}, {sum(sizes) / 2**20:.0f} MiB in all.")
    return 0


def missing_wheels(folder: Path) -> list[Path]:
    """The wheels whose package this interpreter lacks, or has in an earlier release."""

    def plain(name: str) -> str:
        return re.sub(r"[-_.]+", "_", name).lower()

    def is_missing(wheel: Path) -> bool:
        name, version, *_ = wheel.name.split("-")
        return plain(name) not in installed or Version(installed[plain(name)]) < Version(version)

    installed = {plain(package.name): package.version for package in importlib.metadata.distributions()}
    return list(filter(is_missing, sorted(folder.glob("*.whl"))))


def run_for(seconds: float, arguments: list[str], env: dict[str, str]) -> str:
    """Runs Python with `arguments`, and says how that ended. When the time is up, it and its children are killed."""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            return "STOPPED at the time limit"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    if not any(KIT.glob("*.whl")):
        sys.exit(f"{KIT} has no wheels. Run `python scripts/gpu_kit.py pack` on a machine with a network first.")
    with tempfile.TemporaryDirectory() as site:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", f"--target={site}"]
        if (wheels := missing_wheels(KIT)) and subprocess.run([*install, *wheels]).returncode:
            sys.exit(f"The wheels do not install. Pack them with --python-version={get_python_version()}.")
        env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{site}", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        env["SFT_TEST_PLATFORM"] = "cpu" if options.cpu else "cuda"
        small = ["--cpu", "--length=256", "--steps=5", "--accumulation=1"]
        benchmark = ["scripts/benchmark_gpu.py", *(small if options.cpu else [])]
        tests = ["-m", "pytest", "--verbose", "--tb=short", "--numprocesses=auto", "--maxprocesses=12", *TESTS]
        # One after the other, so that the tests do not slow the benchmark. They get whatever time it leaves.
        results = {}
        if options.only != "tests":
            results["benchmark"] = run_for(options.seconds * (0.95 if options.only else 0.55), benchmark, env)
        if options.only != "benchmark":
            results["tests"] = run_for(deadline - time.monotonic(), tests, env)
    print("; ".join(f"{name}: {result}" for name, result in results.items()))
    return int(set(results.values()) != {"passed"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    packing, running = commands.add_parser("pack"), commands.add_parser("run")
    packing.set_defaults(command=pack)
    packing.add_argument("--python-version", default="3.12", help="of the GPU machine (default: 3.12)")
    packing.add_argument("--jax-version", default="0.11", choices=TOKAMAX_BY_JAX, help="its JAX (default: 0.11)")
    packing.add_argument("--machine", default="x86_64", help="its processor (default: x86_64)")
    packing.add_argument("--also", nargs="*", default=[], help="other packages that it lacks")
    running.set_defaults(command=run)
    running.add_argument("--seconds", type=float, default=570, help="time limit (default: 570)")
    running.add_argument("--only", choices=["benchmark", "tests"], help="give all the time to one of them")
    running.add_argument("--cpu", action="store_true", help="try the kit out with no GPU")
    options = parser.parse_args()
    return options.command(options)


if __name__ == "__main__":
    sys.exit(main())
