"""Ten simple questions that each need one of five tools, for real models."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai


def _tool(name, description, /, **properties):
    schema = {key: {"type": kind, "description": text} for key, (kind, text) in properties.items()}
    parameters = {"type": "object", "properties": schema, "required": list(schema)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_weather", "Gets the current weather in a city.", city=("string", "The city.")),
    _tool("get_stock_price", "Gets a stock's price.", symbol=("string", "The ticker symbol.")),
    _tool("get_order_status", "Finds where an order is.", order_id=("integer", "Its number.")),
    _tool("find_phone_number", "Looks up a contact's phone number.", name=("string", "Who.")),
    _tool("get_local_time", "Gets the current time in a city.", city=("string", "The city.")),
]
# A question, the tool and the argument that it needs, the result, and a word of the answer.
CASES = [
    ("What is the weather in Oslo?", "get_weather", "Oslo", '{"celsius": 17}', "17"),
    ("How warm is it in Lima right now?", "get_weather", "Lima", "23 C, cloudy", "23"),
    ("What does AAPL stock cost?", "get_stock_price", "AAPL", '{"price": 187.44}', "187.44"),
    ("Tell me the share price of MSFT.", "get_stock_price", "MSFT", "412.09 USD", "412.09"),
    ("Where is my order 5521?", "get_order_status", 5521, '{"location": "Denver"}', "Denver"),
    ("Has order 830 shipped?", "get_order_status", 830, "Shipped on Tuesday", "Tuesday"),
    ("What is Maria's phone number?", "find_phone_number", "Maria", "555-0142", "555-0142"),
    ("I need Tom's phone number.", "find_phone_number", "Tom", '{"phone": "555-0199"}', "0199"),
    ("What time is it in Tokyo?", "get_local_time", "Tokyo", '{"time": "9:47"}', "9:47"),
    ("Tell me the current time in Cairo.", "get_local_time", "Cairo", "11:23", "11:23"),
]  # fmt: skip


def passed(url, reasons):
    """How many of the cases the model gets right, greedily. It prints each."""
    api = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3000)
    model = api.models.list().data[0].id

    def ask(messages):
        options = {"tools": TOOLS, "temperature": 0, "max_tokens": 1000}
        return (
            api.chat.completions.create(model=model, messages=messages, **options)
            .choices[0]
            .message
        )

    def run(case):
        question, name, argument, result, word = case
        messages = [{"role": "user", "content": question}]
        first = ask(messages)
        calls = [(call.function.name, call.function.arguments) for call in first.tool_calls or ()]
        answer = None
        if [(n, list(json.loads(text).values())) for n, text in calls] == [(name, [argument])]:
            messages += [
                first,
                {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": result},
            ]
            answer = ask(messages).content
        reasoning = getattr(first, "reasoning", "")
        good = word in (answer or "") and answer != result and bool(reasoning) == reasons
        print(good, question, len(reasoning), repr(first.content), calls, repr(answer))
        return good

    with api, ThreadPoolExecutor(len(CASES)) as threads:
        return sum(threads.map(run, CASES))
