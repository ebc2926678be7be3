"""Adapters through a real server: in one batch, swapped, loaded, unloaded and through a crash."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import openai
import pytest
import torch

from shardline import ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import AdminStub
from support import adapters, models, oracle, traffic
from support.server import SLOW, Server, run, wait_for

PROMPT = list(range(2, 52))
KEY = [("authorization", "Bearer open sesame")]


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        pytest.param([], 0.05, marks=pytest.mark.full),
        (["--num-shard=2"], 0.05),
        pytest.param(["--kernels=reference", "--dtype=float32"], 0.003, marks=pytest.mark.full),
        pytest.param(
            ["--kernels=reference", "--dtype=float32", "--num-shard=2"],
            0.003,
            marks=pytest.mark.full,
        ),
    ],
    ids=str,
)
def test_reference_adapters_in_one_batch_with_the_base(flags, tolerance):
    folders = {name: models.reference_checkpoint(name) for name in ("base", "lora-a", "xlora")}
    listed = ",".join(f"{name}={folders[name][0]}" for name in ("lora-a", "xlora"))
    with Server.serve(folders["base"][0], f"--lora-adapters={listed}", *flags) as server:

        def check(name):
            generate = oracle.through(server.client, model=name.replace("base", ""))
            oracle.check_cases(folders[name][1], generate, tolerance)

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(check, folders))
        tokens = sum(len(case["greedy_ids"]) for _, cases in folders.values() for case in cases)
        assert server.load.steps < 0.7 * tokens  # so the three did share steps


@pytest.fixture(scope="module")
def adapter_files(tiny, tmp_path_factory):
    """A folder with adapters of each kind, and the oracle of each by name."""
    folder = tmp_path_factory.mktemp("adapters")
    truths = {
        name: adapters.lora(tiny, folder / name, seed, use_dora=name == "c")
        for seed, name in enumerate("abc")
    }
    truths["x"], truths["peft"] = adapters.xlora(tiny, folder / "x", [["q_proj", "up_proj"]] * 2)
    direction = torch.randn(192, generator=torch.Generator().manual_seed(0))
    adapters.control_vector(folder / "calm.gguf", {1: direction})
    base = oracle.load(tiny)
    truths["calm"] = adapters.steered(base, base.model.layers, {1: -2 * direction})
    return folder, truths


@pytest.fixture(scope="module")
def served(tiny, adapter_files):
    folder = adapter_files[0]
    flags = [
        "--lora-adapters=" + ", ".join(f"{name}={folder / name}" for name in "abcx"),
        f"--control-vectors=calm={folder}/calm.gguf",
        f"--adapter-folder={folder}",
        "--adapter-memory=0.45",  # holds two LoRAs
        "--kv-cache-tokens=640",
        "--num-shard=2",
    ]
    env = {"SHARDLINE_ADMIN_KEY": "open sesame", "HF_HUB_OFFLINE": "1"}
    with (
        Server.serve(tiny, *flags, env=env, faults=True) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        server.admin = AdminStub(channel)
        yield server


def test_each_kind_agrees_with_its_oracle(served, adapter_files):
    for name, options in [
        ("a", {"model": "a"}),
        ("c", {"adapters": [{"name": "c"}]}),
        ("x", {"model": "x"}),
        ("calm", {"adapters": [{"name": "calm", "weight": -2, "first_layer": 1}]}),
        (
            "b",
            {
                "model": "b",
                "adapters": [{"name": "calm", "last_layer": 0}, {"name": "a", "weight": 0}],
            },
        ),
    ]:
        oracle.check(
            adapter_files[1][name],
            PROMPT,
            oracle.through(served.client, **options)(PROMPT, 12),
            0.003,
        )
    result = oracle.through(served.client, model="x", freeze_scalings_after=3)(PROMPT, 12)
    oracle.check(adapters.frozen(adapter_files[1]["peft"], len(PROMPT) + 2), PROMPT, result, 0.003)


def test_output_is_unchanged_by_swaps_preemption_and_a_crash(served):
    uses = [
        {},
        {"model": "a"},
        {"model": "x", "scalings": True},
        {"model": "b", "adapters": [{"name": "a", "weight": 0.5}]},
        {"model": "c"},
        {"model": "x", "freeze_scalings_after": 4, "adapters": [{"name": "calm"}]},
    ]
    requests = [
        request | uses[i % 6] for i, request in enumerate(traffic.requests(12, max_tokens=180))
    ]
    alone, before = traffic.one_by_one(served.client, requests), served.load
    assert traffic.Streams(served.client, requests).finish() == alone
    assert served.load.preemptions > before.preemptions
    assert served.load.adapter_swaps > before.adapter_swaps + 2

    streams = traffic.Streams(served.client, requests)
    wait_for(lambda: streams.tokens > 100)
    served.shards()[0].kill()
    assert streams.finish() == alone and served.load.recoveries == before.recoveries + 1
    served.wait_idle()


def test_no_block_is_shared_between_adapters(served):
    def cached(**options):
        return served.client.generate([9] * 40, max_tokens=1, **options).usage.cached_tokens

    uses = [{}, {"model": "a"}, {"model": "x"}, {"adapters": [{"name": "a", "weight": 0.5}]}]
    assert [cached(**use) for use in uses * 2] == [0] * 4 + [32] * 4


def test_tgi_adapter_id_selects_an_adapter(served):
    def first(**parameters):
        body = {
            "inputs": "the list",
            "parameters": {"max_new_tokens": 1, "details": True} | parameters,
        }
        return served.http("/generate", body)[1]["details"]["tokens"][0]["logprob"]

    truth = served.client.generate("the list", model="a", max_tokens=1, temperature=0).tokens[0]
    assert first(adapter_id="a") == pytest.approx(truth.logprob, abs=1e-4) != first()


def test_openai_lists_adapters_and_returns_xlora_scalings(served, adapter_files):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
    listed = {model.id: getattr(model, "kind", None) for model in client.models.list()}
    assert (
        listed.items()
        >= {served.model: None, "a": "lora", "x": "xlora", "calm": "control_vector"}.items()
    )
    reply = client.completions.create(
        model="x", prompt=PROMPT, max_tokens=1, extra_body={"scalings": True}
    )
    scalings, model = reply.choices[0].scalings, adapter_files[1]["peft"]
    assert reply.model == "x" and scalings["experts"] == ["0", "1"]
    assert scalings["modules"][:2] == ["layers.0.self_attn.q_proj", "layers.0.mlp.up_proj"]
    model(input_ids=torch.tensor([PROMPT]))
    np.testing.assert_allclose(
        scalings["tokens"][0], model.base_model.get_latest_scalings()[0, -1], atol=0.01
    )

    body = {"prompt": PROMPT, "temperature": 0, "adapters": [{"name": "calm", "weight": 3}]}
    text = served.client.generate(
        PROMPT, max_tokens=16, temperature=0, adapters=body["adapters"]
    ).text
    assert served.http("/v1/completions", body)[1]["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("options", "code", "named"),
    [
        ({"model": "z"}, "NOT_FOUND", "'z'"),
        ({"adapters": [{"name": "z"}]}, "NOT_FOUND", "`adapters` 'z'"),
        ({"adapters": [{"name": "a", "weight": float("nan")}]}, "INVALID_ARGUMENT", "weights"),
        ({"adapters": [{"name": "calm", "last_layer": 2}]}, "INVALID_ARGUMENT", "last_layer < 2"),
        ({"adapters": [{"name": "calm"}] * 5}, "INVALID_ARGUMENT", "at most 4"),
        ({"adapters": [{"name": n} for n in "abc"]}, "INVALID_ARGUMENT", "--adapter-memory"),
        ({"adapters": [{"name": "x"}] * 2}, "INVALID_ARGUMENT", "one X-LoRA"),
        ({"model": "a", "scalings": True}, "INVALID_ARGUMENT", "needs an X-LoRA"),
        ({"model": "x", "max_tokens": 400}, "INVALID_ARGUMENT", "two entries a token"),
    ],
    ids=str,
)
def test_bad_uses_are_refused(served, options, code, named):
    with pytest.raises(ShardlineError, match=named) as refusal:
        served.client.generate(PROMPT, **options)
    assert refusal.value.code.name == code


def test_requests_finish_on_the_adapter_that_they_began_with(served, adapter_files):
    def load(source, **more):
        return served.admin.LoadAdapter(
            pb.LoadAdapterRequest(name="n", source=source, **more), metadata=KEY
        )

    request = {"input": [5] * 40, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    apart = [request | {"model": name, "cache_salt": "apart"} for name in "ab"]
    a, b = traffic.one_by_one(served.client, apart)
    shutil.copytree(adapter_files[0] / "a", adapter_files[0] / "copy")
    assert load("copy").kind == "lora"
    shutil.rmtree(adapter_files[0] / "copy")
    streams = traffic.Streams(served.client, [request | {"model": "n", "seed": SLOW}])
    wait_for(lambda: streams.tokens)
    load("b", replace=True)
    assert streams.open
    served.shards()[1].kill()
    reply = served.client.generate(**request, model="n")
    assert list(reply.tokens) == [token for _, token, _ in b] and reply.usage.cached_tokens == 0
    assert streams.finish() == [a] != [b]

    served.admin.UnloadAdapter(pb.UnloadAdapterRequest(name="n"), metadata=KEY)
    with pytest.raises(ShardlineError, match="NOT_FOUND"):
        served.client.generate(**request, model="n")
    load("b")  # the cache knows an adapter by its content
    assert served.client.generate(**request, model="n").usage.cached_tokens == 32


def admin(server, action, key="open sesame", **body):
    with contextlib.closing(server.connect()) as connection:
        connection.request(
            "POST",
            f"/v1/{action}_lora_adapter",
            json.dumps(body),
            {"authorization": f"Bearer {key}"},
        )
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def test_the_admin_routes_and_what_they_refuse(served, adapter_files, tmp_path, server):
    folder, outside = (
        adapter_files[0],
        shutil.copytree(adapter_files[0] / "a", tmp_path / "outside"),
    )
    (folder / "link").symlink_to(outside)
    shutil.copytree(
        outside, folder / "links", copy_function=lambda a, b: folder.joinpath(b).symlink_to(a)
    )
    models.edit_json(shutil.copytree(outside, folder / "odd") / "adapter_config.json", bias="all")
    for source, named in [
        (str(outside), "--adapter-folder"),
        (f"../{tmp_path.name}/outside", "--adapter-folder"),
        ("link", "--adapter-folder"),
        ("links", "--adapter-folder"),
        ("nothing", "--adapter-folder"),
        ("a\0", "lora_path"),
        ("odd", "adapter_config.json: `bias` 'all' is not supported"),
    ]:
        status, text = admin(served, "load", lora_name="new", lora_path=source)
        assert status == 400 and named in text
    assert admin(served, "load", lora_name="a", lora_path="b")[0] == 409
    assert admin(served, "load", lora_name="a b\n", lora_path="b")[0] == 400
    assert admin(served, "load", "wrong", lora_name="new", lora_path="b")[0] == 401
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        served.admin.UnloadAdapter(pb.UnloadAdapterRequest(name="a"))
    assert admin(served, "unload", lora_name="new")[0] == 404

    assert admin(served, "load", lora_name="new", lora_path="x")[0] == 200
    assert served.http("/v1/completions", {"model": "new", "prompt": "a"})[0] == 200
    assert admin(served, "unload", lora_name="new")[0] == 200

    # A server without an admin key has neither admin API.
    assert admin(server, "load", "", lora_name="new", lora_path="b")[0] == 404
    with (
        grpc.insecure_channel(server.address) as channel,
        pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"),
    ):
        AdminStub(channel).LoadAdapter(pb.LoadAdapterRequest())


def test_a_listed_adapter_of_the_wrong_shape_fails_start_up(tiny, adapter_files, tmp_path):
    models.edit_json(
        shutil.copytree(adapter_files[0] / "a", tmp_path / "a") / "adapter_config.json", r=3
    )
    done = run(
        "serve",
        f"--model-id={tiny}",
        "--port=0",
        "--grpc-port=0",
        f"--lora-adapters=odd={tmp_path}/a",
    )
    assert done.returncode == 1 and "the adapter 'odd' is refused" in done.stderr
    assert "lora_A.weight has shape" in done.stderr and "Traceback" not in done.stderr
