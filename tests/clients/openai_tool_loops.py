"""Runs a tool loop with the `openai` client and with openai-agents, and prints what happened."""

import asyncio
import json

import agents
import openai

QUESTION = [{"role": "user", "content": "What is the weather in São Paulo?"}]
FUNCTION = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    },
}
client, calls = openai.OpenAI(max_retries=0), []


def get_weather(city: str, days: int) -> str:
    """Returns the forecast."""
    calls.append({"city": city, "days": days})
    return "sunny"


def chat(stream):
    def ask():
        request = {"model": "agent", "messages": messages, "tools": tools}
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    messages, tools = [*QUESTION], [{"type": "function", "function": FUNCTION}]
    messages.append(reply := ask())
    for call in reply.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ask().content


def responses(stream):
    def ask():
        request = {"model": "agent", "input": items, "tools": [{"type": "function"} | FUNCTION]}
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    items = [*QUESTION]
    items += (output := ask().output)
    for call in (item for item in output if item.type == "function_call"):
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return ask().output_text


async def agent(stream):
    forecaster = agents.Agent(
        "Forecaster", tools=[agents.function_tool(get_weather)], model="agent"
    )
    if not stream:
        return (await agents.Runner.run(forecaster, QUESTION)).final_output
    result = agents.Runner.run_streamed(forecaster, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def main():
    results = {}
    for stream in (False, True):
        for loop in (chat, responses, agent):
            answer = await agent(stream) if loop is agent else loop(stream)
            results[f"{loop.__name__}, stream={stream}"] = {"calls": [*calls], "answer": answer}
            calls.clear()
    print(json.dumps(results))


asyncio.run(main())
