"""Prints why a model cannot be served, from its config files or its GGUF headers alone.

`python -m shardline._hub_check PATH [tokenizer] [TASK]` runs in a separate process, so that the
caller does not keep torch in memory. The model is checked if a value of --task is given.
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


def _model_objection(path: Path, task: str) -> str:
    from shardline_shard.common.errors import LoadError
    from shardline_shard.runner.load import check_config

    try:
        check_config(path, task)
    except LoadError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    model = Path(sys.argv[1])
    objections = (
        _tokenizer_objection(model) if name == "tokenizer" else _model_objection(model, name)
        for name in sys.argv[2:]
    )
    print(next(filter(None, objections), ""))
