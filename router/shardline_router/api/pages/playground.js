// The playground's controls, and what it keeps through a reload.
// Whatever comes from the server or the user is set as text, never as HTML.
import { STORE, drawImage, prepare, storeBeside, urlOf } from "./images.js";
import { element } from "./markdown.js";
import { call, chunks, extend, isEmpty, messagesOf, newReply } from "./server.js";
import { drawTurn } from "./transcript.js";

const EXAMPLE_TOOLS = [{
  name: "get_weather",
  description: "Gives the weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
}];

const $ = (id) => document.getElementById(id);
const chat = $("chat"), settings = $("settings").elements;
const fields = [...settings].filter((input) => input.name && input.name !== "key");
const valueKey = (input) => (input.type === "checkbox" ? "checked" : "value");
const key = () => settings.key.value.trim();
let turns = [], views = new WeakMap(), running = null;
let models = [], attached = [], preparing = Promise.resolve(), numPreparing = 0;
const model = () => models.find(({ id }) => id === settings.model.value);
const allImages = () => [...turns.flatMap((turn) => turn.images ?? []), ...attached];

function report(message) {
  Object.assign($("error"), { textContent: message, hidden: !message });
}

// The key is kept only for this tab. Any later site on the same port could read localStorage.
function save() {
  const values = Object.fromEntries(fields.map((input) => [input.name, input[valueKey(input)]]));
  const kept = turns.filter((turn) => turn.role === "user" || !isEmpty(turn));
  try {
    sessionStorage.setItem(STORE, key());
    const text = JSON.stringify({ values, turns: kept, draft: $("message").value, attached });
    const dropped = storeBeside(text, allImages()).map(({ name }) => name).join(", ");
    if (dropped) report(`The browser's storage is full, so a reload will lose ${dropped}.`);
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
    const unanswered = turns.at(-1)?.role === "user" ? turns.pop() : null;
    $("message").value = saved.draft || (unanswered?.content ?? "");
    attached = [...(unanswered?.images ?? []), ...(saved.attached ?? [])];
    draw();
  } catch {
    [turns, attached] = [[], []]; // Nothing was saved, or it cannot be read.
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
  $("attach").hidden = !model()?.images;
  $("attached").hidden = !attached.length;
  $("attached").replaceChildren(...attached.map(drawAttached));
}

function drawAttached(image) {
  const onclick = () => {
    attached = attached.filter((other) => other !== image);
    draw();
    save();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, ["\u00d7"]);
  return element("div", {}, [drawImage(image), remove]);
}

function blindness() {
  const others = models.filter(({ images }) => images).map(({ id }) => id);
  return `${settings.model.value || "This model"} does not take images.${others.length ? ` Choose ${others.join(" or ")} in the settings.` : ""}`;
}

async function attach(file) {
  const { images: limits, max_request_bytes } = model() ?? {};
  if (!limits) throw new Error(blindness());
  if (allImages().filter(urlOf).length >= limits.max_images)
    throw new Error(`A chat may have ${limits.max_images} images, so ${file.name} was left out.`);
  // Each request has the whole chat, so half of the room is left for what follows.
  const used = new Blob([JSON.stringify([...turns, { role: "user", images: attached }].flatMap(messagesOf))]).size;
  const image = await prepare(file, (max_request_bytes - used) / 2, limits.max_image_pixels);
  attached = [...attached, image];
  draw();
  save();
}

// One at a time, as each image's share of the request depends on those before it.
function attachAll(files) {
  report("");
  for (const file of files) {
    numPreparing++;
    preparing = preparing.then(() => attach(file)).catch(fail).finally(() => numPreparing--);
  }
  $("message").focus();
}

function fail(error) {
  if (error.status === 401) $("key-label").hidden = false;
  report(error.status === 401 && !key() ? "This server needs an API key. Enter it in the settings." : error.message);
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models", key())).json(), chosen = settings.model.value;
    models = data.filter(({ task }) => task === "generate");
    settings.model.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
    draw();
    report(models.length ? "" : "This server has no model that generates text.");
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
    attached = [...(question?.images ?? []), ...attached];
  }
  running = null;
  draw();
  save();
  if (!$("message").value) chat.querySelector(".call textarea")?.focus();
}

async function watchCache() {
  try {
    const text = document.hidden ? "" : await (await fetch("metrics")).text();
    // An adapter counts under its base model.
    const label = `=${JSON.stringify(model()?.parent ?? settings.model.value)}`, lines = text.split("\n");
    const isOf = (name) => (line) => line.startsWith(`${name} `) || (line.startsWith(`${name}{`) && line.includes(label));
    const read = (name) => Number(lines.find(isOf(name)).split(" ").at(-1));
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
  while (numPreparing) await preparing;
  const content = $("message").value, images = attached.filter(urlOf);
  if (running || !(content.trim() || images.length)) return;
  if (model() && !model().images && allImages().some(urlOf)) return report(blindness());
  $("message").value = "";
  attached = [];
  ask({ role: "user", content, images });
};
$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  attachAll([...target.files]);
  target.value = ""; // Otherwise the same file could not be chosen again.
};
$("message").onpaste = (event) => {
  // A spreadsheet copies both its text and a picture of that text.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachAll([...files]);
};
// Left to itself, the browser would leave the page to show a dropped file.
for (const type of ["dragover", "dragleave", "drop"])
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover" && Boolean(model()?.images));
    if (type === "drop") attachAll([...event.dataTransfer.files]);
  });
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
  [turns, attached] = [[], []];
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
settings.model.onchange = () => {
  report("");
  draw();
};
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
