"""The stages, and the command of each of their steps."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.environment import ROOT

STAGES = {
    "kernels": ("kernel-tests", "memcheck"),
    "models": ("model-tests",),
    "server": ("server-tests",),
    "speed": ("serving-speed", "kernel-speed"),
}
_MEMCHECK = (
    "--tool=memcheck",
    "--target-processes=all",
    "--error-exitcode=99",
    "--launch-timeout=0",  # importing torch can take longer than the default of 10 s
    "--report-api-errors=no",  # torch probes with calls that may fail, and raises for the others
    "--show-backtrace=device",
    "--print-limit=20",
)


@dataclass(frozen=True)
class Step:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    junit: Path | None = None  # where pytest writes its results
    figures: Path | None = None  # where a benchmark writes its results, if not to its output


def stage_of(test_file: Path) -> str | None:
    """Sorts a file of tests/cuda by what it uses, so that a new file needs no entry here."""
    source = test_file.read_text()
    if re.search("offline|simulat", test_file.name):
        return None  # these stand in for a GPU, and make no use of one
    if "support.server" in source or "ranks" in test_file.name:
        return "server"
    takes_ops = re.search(r"def test_\w+\([^)]*\bops\b", source)
    return "kernels" if takes_ops or "kernel" in test_file.name else "models"


@dataclass(frozen=True)
class Steps:
    """Builds the steps' commands for one run."""

    python: Path
    scratch: Path
    workers: int
    pytest_args: Sequence[str]
    serving_args: Sequence[str]

    def named(self, name: str) -> Step | None:
        """Returns None for `memcheck` on a machine without compute-sanitizer."""
        match name:
            case "kernel-tests":
                return self._pytest(name, "kernels")
            case "memcheck":
                return self._memcheck()
            case "model-tests":
                return self._pytest(name, "models")
            case "server-tests":
                return self._pytest(name, "server")
            case "serving-speed":
                figures = self.scratch / "serving.txt"
                script = "benchmarks/gpu_serving.py", f"--figures={figures}", *self.serving_args
                return Step([str(self.python), *script], figures=figures)
            case _:
                return Step([str(self.python), "benchmarks/gpu.py"])

    def _pytest(self, name: str, stage: str) -> Step:
        files = [f for f in sorted(ROOT.glob("tests/cuda/test_*.py")) if stage_of(f) == stage]
        junit = self.scratch / f"{name}.xml"
        command = [str(self.python), "-m", "pytest", *(str(f.relative_to(ROOT)) for f in files)]
        command += ["-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        # Most of the time goes to Triton, which compiles on one core in each process.
        command += [f"--numprocesses={self.workers if self.workers > 1 else 0}", "--dist=worksteal"]
        command += ["--full", "-q", "--tb=short", "--durations=5", "--disable-warnings"]
        command += ["--continue-on-collection-errors", f"--basetemp={self.scratch / name}"]
        command += [f"--junitxml={junit}", *self.pytest_args]
        return Step(command, {"OMP_NUM_THREADS": "1"}, junit)

    def _memcheck(self) -> Step | None:
        name = "compute-sanitizer"
        if not (sanitizer := shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")):
            return None
        tests = self._pytest("memcheck", "kernels")
        # With the cache, an access past a tensor's end would land in another part of its block.
        variables = tests.variables | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Step([sanitizer, *_MEMCHECK, *tests.command, "--maxfail=20"], variables, tests.junit)
