"""Downloads the wheels that `make gpu-check` needs on a machine with no network."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# What a PyTorch image with transformers and pytest usually lacks, or has in too old a version.
PACKAGES = (
    "annotated-types",
    "gguf",
    "googleapis-common-protos",
    "grpcio",
    "grpcio-health-checking",
    "grpcio-reflection",
    "httptools",
    "llguidance",
    "opentelemetry-api",
    "opentelemetry-exporter-http-transport",
    "opentelemetry-exporter-otlp-common",
    "opentelemetry-exporter-otlp-proto-common",
    "opentelemetry-exporter-otlp-proto-grpc",
    "opentelemetry-exporter-otlp-proto-http",
    "opentelemetry-proto",
    "opentelemetry-sdk",
    "opentelemetry-semantic-conventions",
    "protobuf",
    "pydantic",
    "pydantic-core",
    "starlette",
    "typing-extensions",
    "typing-inspection",
    "uvicorn",
    "xxhash",
)
# pip matches a platform tag exactly, so each is named, up to the glibc that llguidance needs.
GLIBC_TAGS = ("2014", *(f"_2_{minor}" for minor in range(17, 32)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extra", nargs="*", help="more packages; their dependencies are not added")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="where they go")
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as downloads:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--disable-pip-version-check", "--only-binary=:all:", "--implementation=cp"]
        command += [f"--python-version={options.python_version}", f"--dest={downloads}"]
        command += [f"--platform=manylinux{tag}_{options.machine}" for tag in GLIBC_TAGS]
        command += [f"--constraint={ROOT / 'constraints.txt'}", *PACKAGES, *options.extra]
        if subprocess.run(command).returncode:
            sys.exit("error: pip could not download the wheels")
        # Two versions of a package would be unpacked over each other.
        options.wheels.mkdir(parents=True, exist_ok=True)
        for old in options.wheels.glob("*.whl"):
            old.unlink()
        wheels = list(Path(downloads).iterdir())
        size = sum((options.wheels / w.name).write_bytes(w.read_bytes()) for w in wheels)
    print(f"{len(wheels)} wheels, {size / 1e6:.1f} MB, are in {options.wheels}")


if __name__ == "__main__":
    main()
