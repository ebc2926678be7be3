"""Prints why a model cannot be served, from its config files or its GGUF headers alone.

`python -m shardline._hub_check PATH [tokenizer] [model]` runs in a separate process, so that the
caller does not keep torch in memory.
"""

import sys
from pathlib import Path


def _tokenizer_objection(path: Path) -> str:
    from shardline_router.core.errors import StartupError
    from shardline_router.text.gguf import from_gguf
    from shardline_router.text.vocabulary import check_folder

    try:
        if path.is_file():
            from_gguf(path)
        else:
            check_folder(path)
    except StartupError as error:
        return str(error)
    return ""


def _model_objection(path: Path) -> str:
    from shardline_shard.common.errors import LoadError
    from shardline_shard.models.loader import check_config

    try:
        check_config(path)
    except LoadError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    checks = {"tokenizer": _tokenizer_objection, "model": _model_objection}
    objections = (checks[name](Path(sys.argv[1])) for name in sys.argv[2:])
    print(next(filter(None, objections), ""))
