"""Several routers with several models, one of which has a single replica."""

import json

import pytest

from support.fleet import ENV, Shard
from support.server import Server, wait_for


def status(router, model):
    return router.http("/v1/completions", {"model": model, "prompt": "a", "max_tokens": 1})[0]


@pytest.mark.quick(is_lost=[False])
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_router_serves_one_model_while_it_lacks_another(tiny, stack, tmp_path, is_lost):
    shards = {
        model: [stack.enter_context(Shard(tiny, f"--replica-name={name}")) for name in names]
        for model, names in (("x", "ab"), ("y", "a"))
    }
    models = [
        {"name": name, "model": str(tiny), "shards": [shard.address for shard in own]}
        for name, own in shards.items()
    ]
    (config := tmp_path / "app.yaml").write_text(json.dumps({"models": models}))

    def start():
        router = stack.enter_context(Server("router", None, f"--config={config}", env=ENV))
        router.wait_ready()
        return router

    first = start()
    if is_lost:
        shards["y"][0].popen.kill()
    second = start()
    wait_for(lambda: "Try:" in second.log)
    assert (status(second, "x"), status(second, "y")) == (200, 503)
    if not is_lost:
        listed = second.http("/v1/models")[1]["data"]
        found = [(model["id"], model["ready"], model["max_model_len"]) for model in listed]
        assert found == [("x", True, 4096), ("y", False, None)]
        first.popen.terminate()
        wait_for(lambda: status(second, "y") == 200)
