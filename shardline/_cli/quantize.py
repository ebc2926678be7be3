import contextlib
import logging
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress

from shardline import _hub
from shardline._cli import values
from shardline._cli.flags import count, flag, switch
from shardline._cli.interrupts import interruptible
from shardline._errors import CommandError

log = logging.getLogger(__name__)


def quantize(
    model_id: Annotated[str, flag("Model", "A float model: a Hub id or a folder.")],
    text: Annotated[
        list[Path],
        flag("Calibration", 'A text file, or .jsonl with "text" or "messages". Repeatable.'),
    ],
    output: Annotated[Path, flag("Checkpoint", "Where to write: a new or empty folder.")],
    revision: Annotated[str | None, flag("Model", "A branch, tag or commit on the Hub.")] = None,
    bits: Annotated[int, flag("Checkpoint", "Bits per weight: 2, 3, 4 or 8.", metavar="N")] = 4,
    group_size: Annotated[
        int,
        flag("Checkpoint", "Weights per scale: 16 to 1024, or -1 for a whole row.", metavar="N"),
    ] = 32,
    symmetric: Annotated[
        bool,
        switch(
            "Checkpoint",
            "--symmetric",
            "No zero points: less exact, but every GPTQ reader supports it.",
        ),
    ] = False,
    tokens: Annotated[
        int, count("Calibration", "Max tokens of the text to use.", minimum=2048)
    ] = 32768,
    passage_tokens: Annotated[
        int, count("Calibration", "Tokens in each calibration sequence.", minimum=16)
    ] = 512,
    threads: Annotated[
        int | None, count("Machine", "CPU threads. Default: one per physical core.", 1024)
    ] = None,
    cpu: Annotated[
        bool, switch("Machine", "--cpu", "Run on the CPU even if there is a GPU.")
    ] = False,
) -> None:
    """Write a GPTQ checkpoint, calibrated on your text."""
    from shardline._quantize.output import staged
    from shardline._quantize.text import passages, read
    from shardline_router.core.errors import StartupError
    from shardline_router.text.tokenizer import Tokenizer
    from shardline_shard.common import machine
    from shardline_shard.common.errors import LoadError

    if bits not in (2, 3, 4, 8):
        raise CommandError(f"--bits must be 2, 3, 4 or 8, not {bits}")
    if group_size not in (-1, 16, 32, 64, 128, 256, 512, 1024):
        raise CommandError(
            f"--group-size must be a power of two from 16 to 1024, or -1, not {group_size}"
        )
    if passage_tokens > tokens:
        raise CommandError(f"--passage-tokens must be at most --tokens, which is {tokens}")
    documents, output = [document for path in text for document in read(path)], output.expanduser()
    with (
        interruptible() as check_interrupted,
        staged(output) as stage,
        values.reported(None, LoadError),
        values.reported(None, StartupError),
    ):
        names_gguf_type = ":" in model_id and not Path(model_id).expanduser().exists()
        if names_gguf_type or (source := _hub.resolve(model_id, revision, weights=False)).is_file():
            raise CommandError(
                f"--model-id {model_id} is GGUF; give the float safetensors that it came from"
            )
        tokenizer = Tokenizer(source)

        def cut(length: int) -> list[list[int]]:
            return passages(documents, tokenizer, tokens, length)

        chosen = cut(passage_tokens)  # before the download, which may be long

        import torch

        from shardline_shard.quantizer.job import Job, check_float
        from shardline_shard.quantizer.solver import Grid

        check_float(source)
        torch.set_num_threads(threads or machine.host_partition(0, 1)[1])
        device = torch.device("cpu" if cpu or not torch.cuda.is_available() else "cuda")
        source = _hub.resolve(model_id, revision, weights=True)
        job = Job(source, Grid(bits, group_size, symmetric), device)
        if job.spec.context_length < passage_tokens:
            chosen = cut(job.spec.context_length)
        log.info(
            "calibrating on %d passages of %d tokens, on %s", len(chosen), len(chosen[0]), device
        )
        with _progress(job.num_weights, check_interrupted) as advance:
            job.run(chosen, stage, advance)
    size = sum(file.stat().st_size for file in output.iterdir())
    folder = shlex.quote(str(output.absolute()))
    print(f"wrote {size / 1e6:,.0f} MB; run it with: shardline serve --model-id {folder}")


@contextlib.contextmanager
def _progress(total: int, check_interrupted: Callable[[], None]) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal, and otherwise logs a line for every 10%."""
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, speed_estimate_period=3600, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Quantizing", total=total)

        def advance(weights: int) -> None:
            check_interrupted()
            before = int(bar.tasks[0].completed)
            bar.advance(task, weights)
            if bar.disable and 10 * (before + weights) // total > 10 * before // total:
                log.info("%d%% done", 100 * (before + weights) // total)

        yield advance
