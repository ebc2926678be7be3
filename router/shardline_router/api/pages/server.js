// Calls the OpenAI routes of the server that served this page.
import { urlOf } from "./images.js";

export async function call(path, key, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may not be JSON.
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue; // An idle stream has comments.
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

// A reply keeps its reasoning and its answer as [text, logprob] tokens, and its calls with their results.
export const newReply = () => ({ role: "assistant", reasoning: [], answer: [], calls: [], finish: null });
export const textOf = (tokens) => tokens.map(([text]) => text).join("");
export const isEmpty = (reply) => !(reply.reasoning.length || reply.answer.length || reply.calls.length);

export function extend(reply, { delta, logprobs, finish_reason }) {
  const logprob = logprobs?.content?.[0]?.logprob ?? 0;
  if (delta.reasoning) reply.reasoning.push([delta.reasoning, logprob]);
  if (delta.content) reply.answer.push([delta.content, logprob]);
  for (const { index, id, function: { name, arguments: piece } } of delta.tool_calls ?? [])
    (reply.calls[index] ??= { id, name, arguments: "", result: "" }).arguments += piece ?? "";
  reply.finish = finish_reason;
}

// A call that was cut off has no result, and is not sent back.
export function isWhole(call) {
  try {
    return Boolean(JSON.parse(call.arguments));
  } catch {
    return false;
  }
}

function contentOf({ content, images = [] }) {
  const parts = images.map(urlOf).filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, ...(content ? [{ type: "text", text: content }] : [])] : content;
}

export function messagesOf(turn) {
  if (turn.role === "user") return [{ role: "user", content: contentOf(turn) }];
  const calls = turn.calls.filter(isWhole), message = { role: "assistant", content: textOf(turn.answer) };
  if (turn.reasoning.length) message.reasoning = textOf(turn.reasoning);
  if (calls.length)
    message.tool_calls = calls.map(({ id, name, arguments: text }) =>
      ({ id, type: "function", function: { name, arguments: text } }));
  return [message, ...calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }))];
}
