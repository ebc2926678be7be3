"""Writes constraints.txt, or checks it. Both read only the metadata of PyPI's packages."""

import argparse
import itertools
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
# llguidance has no wheels for an older glibc.
PLATFORMS = ("x86_64-manylinux_2_31", "aarch64-manylinux_2_31")


def resolve(*options: str) -> subprocess.CompletedProcess[str]:
    """Resolves all that the project needs to build, serve and test."""
    folders = ROOT, ROOT / "clients/python"
    projects = [tomllib.loads((folder / "pyproject.toml").read_text()) for folder in folders]
    # Without --no-config, a machine's own index could offer a torch that users do not get.
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-config", "--no-annotate"]
    command += ["--python", sys.executable, "pyproject.toml", "-", "--extra=dev", *options]
    build_requirements = "\n".join(
        requirement for project in projects for requirement in project["build-system"]["requires"]
    )
    return subprocess.run(
        command, cwd=ROOT, input=build_requirements, capture_output=True, text=True
    )


def write(constraints: Path, uv_options: list[str]) -> None:
    result = resolve(
        "--universal",
        f"--python-version={PYTHONS[0]}",
        "--fork-strategy=fewest",
        "--custom-compile-command=make pins",
        f"--output-file={constraints}",
        *uv_options,
    )
    if result.returncode:
        sys.exit(result.stderr)


def check(constraints: Path) -> None:
    pinned = {line.split(";")[0].strip() for line in constraints.read_text().splitlines()}
    for python, platform in itertools.product(PYTHONS, PLATFORMS):
        target = f"Python {python} on {platform}"
        result = resolve(
            f"--python-version={python}",
            f"--python-platform={platform}",
            f"--constraints={constraints}",
            "--only-binary=:all:",
            "--no-header",
        )
        if result.returncode:
            sys.exit(f"{constraints.name} does not resolve for {target}:\n{result.stderr}")
        needed = result.stdout.split()
        if unpinned := sorted(set(needed) - pinned):
            sys.exit(f"{target} needs {', '.join(unpinned)}, not yet pinned: run `make pins`")
        print(f"{target}: {len(needed)} packages, all pinned, all with wheels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to uv.")
    parser.add_argument("--check", action="store_true", help="write nothing")
    parser.add_argument("--file", type=Path, default=ROOT / "constraints.txt")
    args, uv_options = parser.parse_known_args()
    if not args.check:
        write(args.file.resolve(), uv_options)
    check(args.file.resolve())


if __name__ == "__main__":
    main()
