// Whatever comes from the server or the user is set as text, never as HTML.
const $ = (id) => document.getElementById(id);
const settings = $("settings").elements;
const history = [];
let running = null;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function report(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

async function call(path, options = {}) {
  const key = settings.key.value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) $("key-label").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    settings.model.replaceChildren(...data.map(({ id }) => new Option(id, id)));
    report("");
  } catch (error) {
    report(error.message);
    if ($("key-label").hidden) setTimeout(listModels, 2000); // The server may still be loading.
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const whole = (rest + chunk.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event !== "data: [DONE]") yield JSON.parse(event.slice(6));
  }
}

function body(messages) {
  const numbers = [...settings].filter((input) => input.type === "number" && input.value);
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  return JSON.stringify({
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    model: settings.model.value,
    messages: [...system, ...messages],
    stream: true,
    logprobs: true,
  });
}

function paint(span, logprob) {
  const probability = Math.exp(logprob);
  span.style.setProperty("--probability", probability);
  span.title = `${(100 * probability).toFixed(1)}%`;
}

async function answer(question) {
  const chat = $("chat"), asked = add(chat, "div", "user", question.content);
  const bubble = add(chat, "div", "assistant"), reply = { role: "assistant", content: "" };
  const reasoning = add(bubble, "div", "reasoning"), text = add(bubble, "div", "answer");
  const start = performance.now(), { signal } = running;
  let first, tokens = 0;
  try {
    const options = { method: "POST", body: body([...history, question]), signal };
    for await (const event of events(await call("v1/chat/completions", options))) {
      if (event.error) throw new Error(event.error.message);
      const { delta, logprobs } = event.choices[0];
      if (!logprobs) continue;
      const follow = chat.scrollHeight - chat.scrollTop < chat.clientHeight + 60;
      for (const [into, content] of [[reasoning, delta.reasoning], [text, delta.content]])
        if (content) paint(add(into, "span", "token", content), logprobs.content[0].logprob);
      reply.content += delta.content ?? "";
      if (follow) chat.scrollTop = chat.scrollHeight;
      const now = performance.now();
      first ??= now;
      $("first").textContent = `${Math.round(first - start)} ms`;
      if (tokens++ && now > first) $("speed").textContent = (1000 * (tokens - 1) / (now - first)).toFixed(1);
    }
  } catch (error) {
    if (!signal.aborted) report(error.message);
  }
  if (!asked.isConnected) return; // the chat was cleared
  if (tokens) return history.push(question, reply);
  asked.remove();
  bubble.remove();
  $("message").value ||= question.content;
}

async function watchCache() {
  try {
    const text = document.hidden ? "" : await (await fetch("metrics")).text();
    const read = (name) => Number(text.match(new RegExp(`^${name} (.*)`, "m"))[1]);
    const used = read("shardline_kv_tokens_in_use"), size = read("tgi_batch_max_total_tokens");
    $("kv").textContent = `${used.toLocaleString()} of ${size.toLocaleString()} tokens`;
    $("kv-meter").value = size && used / size;
  } catch {
    $("kv").textContent = "-";
  }
  setTimeout(watchCache, 1000);
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = $("message").value;
  if (!content.trim()) return;
  running = new AbortController();
  $("message").value = "";
  $("send").textContent = "Stop";
  report("");
  await answer({ role: "user", content });
  running = null;
  $("send").textContent = "Send";
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
$("clear").onclick = () => {
  running?.abort();
  history.length = 0;
  $("chat").replaceChildren();
};
$("settings").onsubmit = (event) => event.preventDefault();
settings.key.onchange = listModels;
listModels();
watchCache();
