"""Which results share a message."""

from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_shard.serving import outbox


@pytest.mark.parametrize(
    ("seconds", "queued", "sizes"),
    [
        (0.005, [1, 1, 0], [1, 1, 1]),
        (0.005, [4, 3, 2, 1, 3, 2, 1, 0], [4, 3, 1]),
        (0.02, [7, 6, 5, 4, 3, 2, 1, 0], [3, 3, 1, 1]),
        (0.06, [3, 2, 1], [1, 1, 1]),
    ],
)
def test_results_wait_only_behind_two_steps_and_for_50_ms(monkeypatch, seconds, queued, sizes):
    clock = (seconds * step for step in range(len(queued)))
    monkeypatch.setattr(outbox, "time", SimpleNamespace(monotonic=clock.__next__))
    box = outbox.Outbox(replies := SimpleQueue())
    for token, num_queued in enumerate(queued):
        box.put_finished(pb.StepResult(tokens=[token], seconds=seconds), num_queued)
    messages = [replies.get()() for _ in range(replies.qsize())]
    assert [1 + len(message.following) for message in messages] == sizes
    results = [result for message in messages for result in (message, *message.following)]
    assert [result.tokens[0] for result in results] == list(range(len(queued)))
