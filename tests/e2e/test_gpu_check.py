"""`make gpu-check`, on a simulated GPU."""

import os
import re
import shlex
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from gpu_check import environment, process
from gpu_check.report import Report, Result
from gpu_check.steps import Step, Steps, stage_of
from support import old_triton
from support.server import ROOT, gone, wait_for

pytest.importorskip("triton")

SIMULATED = {"PYTHONPATH": str(ROOT / "tests/support/simulated_gpu"), "SIMULATED_GPUS": "1"}
# It runs the command that follows its own flags, and reports as the real one does.
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
"$@"; status=$?
echo "========= ERROR SUMMARY: 0 errors"
exit $status
"""


def make(target, stages="", *args, **variables):
    command = ["make", target, f"PYTHON={sys.executable}", f"STAGES={stages}"]
    env = {k: v for k, v in os.environ.items() if not re.match("PYTEST_|TRITON_INTERP|CUDA_VIS", k)}
    return subprocess.run(
        [*command, f"ARGS={shlex.join(args)}"],
        cwd=ROOT, env=env | variables, capture_output=True, text=True,
    )  # fmt: skip


def check(tmp_path, stages, *args, **variables):
    """Returns each step's verdict and summary, and the whole report."""
    folders = f"--output={tmp_path}", f"--wheels={tmp_path / 'wheels'}"
    done = make("gpu-check", stages, *folders, "--workers=1", *args, **variables)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert report in done.stdout
    rows = re.findall(r"^\| ([\w-]+) \| ([\w ]+) \| \d+ \| (.*) \|$", report, re.MULTILINE)
    return {step: (verdict, summary) for step, verdict, summary in rows}, report


def test_a_step_runs_alone_on_the_gpu_that_pythonpath_gives_it(tmp_path):
    steps, report = check(tmp_path, "kernel-tests", "--pytest=-k test_qk_norm", **SIMULATED)
    assert steps == {"kernel-tests": ("passed", "4 passed")}  # two shapes, in both 16-bit types
    assert "Simulated GPU" in report


@pytest.mark.full
@pytest.mark.timeout(7200)
def test_every_stage_runs_to_its_end_from_the_wheels_under_the_oldest_triton(tmp_path):
    """With some of each stage's tests, as the interpreter would take hours over all of them."""
    python = f"--python-version=3.{sys.version_info.minor}", f"--machine={os.uname().machine}"
    done = make("gpu-wheels", "", f"--wheels={tmp_path / 'wheels'}", *python)
    assert done.returncode == 0, done.stderr
    assert sum(wheel.stat().st_size for wheel in (tmp_path / "wheels").iterdir()) < 20e6
    (sanitizer := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    sanitizer.chmod(0o755)
    variables = SIMULATED | {
        "PYTHONPATH": f"{old_triton.install(tmp_path)}:{SIMULATED['PYTHONPATH']}",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    tests = "bfloat16 and (test_qk_norm or test_embedding or lfm2-None or killed_shard or 16-bits)"
    steps, report = check(
        tmp_path, "", "--seconds=3000", f"--pytest=--timeout=3000 -k '{tests}'", **variables
    )
    print(report)
    assert [verdict for verdict, _ in steps.values()] == ["passed"] * 6
    assert all("passed" in summary for _, summary in list(steps.values())[:4])
    assert f"triton: {old_triton.VERSION}" in report and "ERROR SUMMARY: 0 errors" in report
    assert report.count("cuda/sm_90, bfloat16, ready") == report.count("fallbacks: none") == 4


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    done = make("gpu-check", "", f"--wheels={tmp_path}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode and re.match(r"error: torch \S+ sees no GPU\nmake", done.stderr)


def test_every_test_file_is_in_the_stage_that_suits_it(tmp_path):
    stages = {file.stem: stage_of(file) for file in ROOT.glob("tests/cuda/test_*.py")}
    assert stages["test_kernels"] == stages["test_sampling"] == "kernels"
    assert stages["test_families"] == stages["test_adapters"] == stages["test_engine"] == "models"
    assert stages["test_server"] == stages["test_two_ranks"] == "server"
    assert {name for name in stages if not stages[name]} == {
        "test_offline", "test_offline_race_detector", "test_simulated_gpu", "test_simulation"
    }  # fmt: skip
    assert "--full" in Steps(tmp_path, tmp_path, 2, [], []).named("model-tests").command


def test_a_wheel_comes_before_the_machines_package_and_must_suit_the_python(tmp_path):
    with zipfile.ZipFile(tmp_path / "grpcio-9-py3-none-any.whl", "w") as wheel:
        wheel.writestr("grpc/__init__.py", "__version__ = 'carried'")
    python = environment.create(tmp_path / "venv", tmp_path)
    code = "import grpc, psutil, shardline_proto; print(grpc.__version__)"
    assert subprocess.check_output([python, "-P", "-c", code], text=True) == "carried\n"
    (tmp_path / "httptools-1-cp39-cp39-manylinux1_x86_64.whl").touch()
    with pytest.raises(SystemExit, match=r"is for Python 3\.9"):
        environment.create(tmp_path / "other", tmp_path)


def test_a_step_that_runs_out_of_time_leaves_its_output_and_no_process(tmp_path, capfd):
    start = time.monotonic()
    status, output = process.run(
        ["sh", "-c", "sleep 100 & echo $!; wait"], os.environ, 1, tmp_path / "log"
    )
    assert status is None and time.monotonic() - start < 20
    assert output == capfd.readouterr().out == (tmp_path / "log").read_text()
    wait_for(lambda: not psutil.pid_exists(int(output)) or gone(psutil.Process(int(output))), 10)


def test_the_report_groups_failures_and_has_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    failure = '<failure message="no luck">E hf_0123456789 at https://me:pw@host/</failure>'
    cases = "".join(f'<testcase classname="a.b" name="{n}">{failure}</testcase>' for n in "xy")
    (junit := tmp_path / "junit.xml").write_text(f'<t>{cases}<testcase name="z"/></t>')
    output = "..========= Invalid __global__ read\n========== slowest durations ==========\n"
    report = Report({}, [Result.of("memcheck", Step([], junit=junit), 99, output, 1)])
    text = report.text()
    assert not report.passed and "| memcheck | failed | 1 | 2 failed, 1 passed |" in text
    assert "FAILED b::x, and 1 more alike\nE $HF_TOKEN at https://host/" in text
    assert "Invalid __global__ read" in text and "slowest" not in text
