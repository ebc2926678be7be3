// The playground's controls, and what it keeps through a reload.
// Whatever comes from the server or the user is set as text, never as HTML.
import { call, chunks, extend, isEmpty, messagesOf, newReply } from "./server.js";
import { drawTurn } from "./transcript.js";

const EXAMPLE_TOOLS = [{
  name: "get_weather",
  description: "Gives the weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
}];
// Behind a proxy, several servers may share one origin.
const STORE = `shardline:${new URL(".", location).pathname}`;

const $ = (id) => document.getElementById(id);
const chat = $("chat"), settings = $("settings").elements;
const fields = [...settings].filter((input) => input.name && input.name !== "key");
const valueKey = (input) => (input.type === "checkbox" ? "checked" : "value");
const key = () => settings.key.value.trim();
let turns = [], views = new WeakMap(), running = null;

function report(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

// The key is kept only for this tab. Any later site on the same port could read localStorage.
function save() {
  const values = Object.fromEntries(fields.map((input) => [input.name, input[valueKey(input)]]));
  const kept = turns.filter((turn) => turn.role === "user" || !isEmpty(turn));
  try {
    sessionStorage.setItem(STORE, key());
    localStorage.setItem(STORE, JSON.stringify({ values, turns: kept, draft: $("message").value }));
  } catch {
    report("The browser's storage is full or turned off, so a reload will lose this chat.");
  }
}

function restore() {
  try {
    settings.key.value = sessionStorage.getItem(STORE) ?? "";
    const saved = JSON.parse(localStorage.getItem(STORE));
    if (saved.values.model && !settings.model.length) settings.model.add(new Option(saved.values.model));
    for (const input of fields) input[valueKey(input)] = saved.values[input.name] ?? input[valueKey(input)];
    turns = saved.turns;
    // A question that got no reply goes back into the box, as templates expect turns to alternate.
    const unanswered = turns.at(-1)?.role === "user" ? turns.pop().content : "";
    $("message").value = saved.draft || unanswered;
    draw();
  } catch {
    turns = []; // Nothing was saved, or it cannot be read.
    draw();
  }
  $("key-label").hidden &&= !key();
  $("tools").open ||= Boolean(settings.tools.value);
}

function following(change) {
  const atEnd = chat.scrollHeight - chat.scrollTop < chat.clientHeight + 60;
  change();
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

function draw() {
  following(() => chat.replaceChildren(...turns.map((turn) => {
    if (!views.has(turn)) views.set(turn, drawTurn(turn, settings.colours.checked));
    const [node, refresh] = views.get(turn);
    refresh(turn !== turns.at(-1) ? "past" : running ? "streaming" : "last");
    return node;
  })));
  $("send").textContent = running ? "Stop" : "Send";
}

function fail(error) {
  if (error.status === 401) $("key-label").hidden = false;
  report(error.status === 401 && !key() ? "This server needs an API key. Enter it in the settings." : error.message);
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models", key())).json(), chosen = settings.model.value;
    settings.model.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
    report("");
  } catch (error) {
    fail(error);
    if (error.status !== 401) setTimeout(listModels, 2000); // The server may still be loading.
  }
}

// A tool may be in OpenAI's form, or be just its `function`.
function tools() {
  if (!settings.tools.value.trim()) return {};
  try {
    const list = [JSON.parse(settings.tools.value)].flat();
    const wrapped = list.map((tool) => (tool?.function ? tool : { type: "function", function: tool }));
    return list.length ? { tools: wrapped, tool_choice: settings.tool_choice.value } : {};
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

function body(history) {
  const numbers = fields.filter((input) => input.type === "number" && input.value);
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  return JSON.stringify({
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    ...tools(),
    model: settings.model.value || undefined,
    messages: [...system, ...history.flatMap(messagesOf)],
    stream: true,
    logprobs: true,
  });
}

async function stream(history, reply, signal) {
  const start = performance.now(), options = { method: "POST", body: body(history), signal };
  let first, tokens = 0, frame = null;
  try {
    for await (const { choices: [choice] } of chunks(await call("v1/chat/completions", key(), options))) {
      extend(reply, choice);
      frame ??= requestAnimationFrame(() => {
        frame = null;
        following(() => views.get(reply)?.[1]("streaming"));
      });
      if (!choice.logprobs?.content?.length) continue;
      const now = performance.now();
      first ??= now;
      tokens += choice.logprobs.content.length;
      $("first").textContent = `${Math.round(first - start)} ms`;
      if (now > first) $("speed").textContent = (1000 * (tokens - 1) / (now - first)).toFixed(1);
    }
  } finally {
    cancelAnimationFrame(frame);
  }
}

// Without a question, the model answers the results of its calls.
async function ask(question) {
  const before = turns, history = question ? [...turns, question] : turns, reply = newReply();
  const { signal } = (running = new AbortController());
  turns = [...history, reply];
  report("");
  draw();
  chat.scrollTop = chat.scrollHeight;
  try {
    await stream(history, reply, signal);
  } catch (error) {
    if (!signal.aborted) fail(error);
  }
  if (turns.includes(reply) && isEmpty(reply) && !reply.finish) {
    turns = before;
    $("message").value ||= question?.content ?? "";
  }
  running = null;
  draw();
  save();
  if (!$("message").value) chat.querySelector(".call textarea")?.focus();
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

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = $("message").value;
  if (!content.trim()) return;
  $("message").value = "";
  ask({ role: "user", content });
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("ask").requestSubmit();
};
chat.onclick = async ({ target }) => {
  if (target.matches(".results") && !running) ask(null);
  if (!target.matches(".copy")) return;
  await navigator.clipboard.writeText(target.closest("figure").querySelector("code").textContent).catch(fail);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
};
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  report("");
  draw();
  save();
};
$("example").onclick = () => {
  settings.tools.value = JSON.stringify(EXAMPLE_TOOLS, null, 2);
  save();
};
$("toggle").onclick = () => ($("toggle").ariaExpanded = $("toggle").ariaExpanded !== "true");
$("settings").onsubmit = (event) => event.preventDefault();
settings.key.onchange = listModels;
settings.colours.onchange = () => {
  views = new WeakMap();
  draw();
};
addEventListener("input", save);
// A reload during a reply keeps what has arrived.
addEventListener("pagehide", () => running && save());
// Tabs share one chat. Otherwise each would overwrite what the others saved.
addEventListener("storage", (event) => event.key === STORE && !running && restore());
restore();
listModels();
watchCache();
