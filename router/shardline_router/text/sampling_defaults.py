from pathlib import Path


def read_sampling_defaults(path: Path) -> dict[str, float]:
    return {}
