"""Checks Shardline on this machine's GPU, and writes a report. It needs no network."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import environment, process
from gpu_check.environment import ROOT
from gpu_check.report import Report, Result
from gpu_check.steps import STAGES, Steps

_WORKER_BYTES = 4 << 30  # of GPU memory: a CUDA context, and a test's tensors or its server
_MAX_WORKERS = 16


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    listed = "; ".join(f"{stage} ({', '.join(steps)})" for stage, steps in STAGES.items())
    add("stages", nargs="*", help=f"stages, or single steps. Default: all of {listed}")
    add("--wheels", type=Path, default=ROOT / "wheels", help="what `make gpu-wheels` collected")
    add("--output", type=Path, default=ROOT / "build/gpu-check", help="for report.md and the logs")
    add("--seconds", type=float, default=450, help="the time limit of each stage")
    add("--workers", type=int, help="test processes. Default: as the cores and GPU memory allow")
    add("--pytest", type=shlex.split, default=[], help="more arguments for pytest")
    add("--serving", type=shlex.split, default=[], help="arguments for benchmarks/gpu_serving.py")
    options = parser.parse_args()
    options.stages = " ".join(options.stages).replace(",", " ").split() or list(STAGES)
    if unknown := set(options.stages).difference(STAGES, *STAGES.values()):
        parser.error(f"there is no stage {unknown.pop()!r}; choose from {listed}")
    return options


def check(options: argparse.Namespace, scratch: Path) -> Report:
    python = environment.create(scratch / "venv", options.wheels)
    variables = environment.variables()
    command = [str(python), "-P", "scripts/gpu_check/probe.py"]
    probe = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        sys.exit(1)
    machine = json.loads(probe.stdout.splitlines()[-1])
    report = Report(machine["facts"])
    print(*(f"{name}: {value}" for name, value in report.facts.items()), sep="\n")
    workers = options.workers or min(
        len(os.sched_getaffinity(0)), machine["free_bytes"] // _WORKER_BYTES, _MAX_WORKERS
    )
    steps = Steps(python, scratch, workers, options.pytest, options.serving)

    options.output.mkdir(parents=True, exist_ok=True)
    for stage, names in STAGES.items():
        log, deadline = options.output / f"{stage}.log", time.monotonic() + options.seconds
        if chosen := [name for name in names if {stage, name} & set(options.stages)]:
            log.write_text("")
        for name in chosen:
            print(f"\n== {stage}: {name}", flush=True)
            start = time.monotonic()
            if not (step := steps.named(name)):
                result = Result(name, "not run", summary="compute-sanitizer is not installed")
            elif start >= deadline:
                result = Result(name, "out of time")
            else:
                ended = process.run(step.command, variables | step.variables, deadline - start, log)
                result = Result.of(name, step, *ended, time.monotonic() - start)
            print(f"== {name}: {result.verdict}, {result.seconds:.0f} s", flush=True)
            report.results.append(result)
            # After every step, so that a run which is cut short leaves its report.
            (options.output / "report.md").write_text(report.text())
    return report


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running step is ended
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            report = check(options, Path(folder))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    print(f"\n{report.text()}\nThis report and each stage's log are in {options.output}")
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
