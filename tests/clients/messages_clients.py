"""Drives a server of the scripted model with the `anthropic` package, LangChain and LiteLLM.

Usage: messages_clients.py URL. It prints a JSON object with each scenario's result or traceback.
All share one process, because importing the clients takes most of the time.
"""

import json
import sys
import traceback
from functools import partial

import anthropic
import litellm
import pydantic
from anthropic import types
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

URL, KEY = sys.argv[1], "dummy"
QUESTION = {"role": "user", "content": "What is the weather?"}
TOO_LONG = [{"role": "user", "content": "long " * 8000}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
TOOL = {"name": "get_weather", "description": "The forecast.", "input_schema": SCHEMA}
ASK = {"model": "agent", "max_tokens": 1000}
client = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0)
calls = []  # the arguments that the tool got in the current scenario


def get_weather(city: str, days: int) -> str:
    """The forecast."""
    calls.append({"city": city, "days": days})
    return "sunny"


def anthropic_loop(create):
    first = create(**ASK, messages=[QUESTION], tools=[TOOL], thinking={"type": "adaptive"})
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    history = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    return create(**ASK, messages=history, tools=[TOOL]).content[-1].text


def with_stream_helper(**request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def anthropic_tool_runner():
    tools = [anthropic.beta_tool(get_weather)]
    runner = client.beta.messages.tool_runner(**ASK, messages=[QUESTION], tools=tools, stream=True)
    return runner.until_done().content[-1].text


class Verdict(pydantic.BaseModel):
    sunny: bool


def anthropic_structured():
    message = client.messages.parse(**ASK, messages=[QUESTION], output_format=Verdict)
    return message.parsed_output.model_dump()


def validated(kind, text):
    """Parses JSON as one of the package's types, with no coercion and no unknown keys."""
    parsed = pydantic.TypeAdapter(kind).validate_json(text, strict=True, extra="forbid")
    return getattr(parsed, "type", "count")


def anthropic_types():
    """Returns the types of the bodies and events that were validated."""
    raw, seen = client.messages.with_streaming_response, set()
    for options in ({"tools": [TOOL]}, {"stop_sequences": ["sunny"]}):
        request = ASK | {"messages": [QUESTION]} | options
        with raw.create(**request) as response:
            seen.add(validated(types.Message, response.read()))
        with raw.create(**request, stream=True) as response:
            data = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
        seen |= {validated(types.RawMessageStreamEvent, text) for text in data}
    with raw.count_tokens(model="agent", messages=[QUESTION]) as response:
        seen.add(validated(types.MessageTokensCount, response.read()))
    for wrong in ({"model": "other"}, {"messages": TOO_LONG}):
        try:
            client.messages.create(**ASK | {"messages": [QUESTION]} | wrong)
        except anthropic.APIStatusError as error:
            seen |= {validated(types.ErrorResponse, error.response.text), type(error).__name__}
    return sorted(seen)


def langchain_model(api, streaming=False):
    kind, url = (ChatOpenAI, f"{URL}/v1") if api == "openai" else (ChatAnthropic, URL)
    return kind(model="agent", base_url=url, api_key=KEY, max_retries=0, streaming=streaming)


def langchain_loop(api, streaming):
    agent = create_agent(langchain_model(api, streaming), [get_weather], system_prompt="Be brief.")
    return agent.invoke({"messages": [QUESTION]})["messages"][-1].text


def litellm_reply(provider, messages, stream=False):
    reply = litellm.completion(
        model=f"{provider}/agent",
        api_base=URL if provider == "anthropic" else f"{URL}/v1",
        api_key=KEY,
        messages=messages,
        tools=[{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}],
        stream=stream,
    )
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


def litellm_loop(provider, stream):
    first = litellm_reply(provider, [QUESTION], stream)
    (call,) = first.tool_calls
    weather = get_weather(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": weather}
    return litellm_reply(provider, [QUESTION, first, result], stream).content


def raises(kind, send, *arguments):
    try:
        send(*arguments, TOO_LONG)
    except kind:
        return kind.__name__
    return None


def scenarios():
    yield "anthropic plain", partial(anthropic_loop, client.messages.create)
    yield "anthropic streamed", partial(anthropic_loop, with_stream_helper)
    yield "anthropic beta", partial(anthropic_loop, client.beta.messages.create)
    yield "anthropic runner", anthropic_tool_runner
    yield "anthropic structured", anthropic_structured
    yield "anthropic types", anthropic_types
    for api in ("openai", "anthropic"):
        yield f"langchain {api} plain", partial(langchain_loop, api, False)
        yield f"langchain {api} streamed", partial(langchain_loop, api, True)
        invoke = langchain_model(api).invoke
        yield f"langchain {api} overflow", partial(raises, ContextOverflowError, invoke)
    for provider in ("openai", "hosted_vllm", "anthropic"):
        yield f"litellm {provider} plain", partial(litellm_loop, provider, False)
        yield f"litellm {provider} streamed", partial(litellm_loop, provider, True)
        overflow = litellm.ContextWindowExceededError
        yield f"litellm {provider} overflow", partial(raises, overflow, litellm_reply, provider)


def loopback_only(event, arguments):
    """Stops a client that would look up another host, as for a tokenizer or a price list."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise RuntimeError(f"a client looked up {arguments[0]}")


sys.addaudithook(loopback_only)
results = {}
for name, run in scenarios():
    calls.clear()
    try:
        results[name] = {"result": run(), "calls": list(calls)}
    except Exception:
        results[name] = {"traceback": traceback.format_exc()}
print(json.dumps(results))
