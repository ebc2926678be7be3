// Draws the turns of a conversation.
import { drawImage } from "./images.js";
import { element, markdown } from "./markdown.js";
import { isWhole, textOf } from "./server.js";

function token([text, logprob]) {
  const probability = Math.exp(logprob);
  const span = element("span", { className: "token", title: `${(100 * probability).toFixed(1)}%` }, [text]);
  span.style.setProperty("--probability", probability);
  return span;
}

// Blocks that have not changed stay in place, so that text can be selected while a reply grows.
function update(parent, nodes) {
  const old = [...parent.children];
  nodes.forEach((node, index) => {
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const node of old.slice(nodes.length)) node.remove();
}

function fill(parent, tokens, coloured) {
  if (!coloured) return update(parent, markdown(textOf(tokens)));
  for (const entry of tokens.slice(parent.childElementCount)) parent.append(token(entry));
}

function drawCall(call, state) {
  const card = element("div", { className: "call" }, [
    element("div", { className: "name" }, ["Calls ", element("code", {}, [call.name])]),
    element("pre", { className: "arguments" }, [call.arguments]),
  ]);
  if (state === "streaming") return card;
  if (!isWhole(call)) card.append(element("p", { className: "note" }, ["This call was cut off."]));
  else if (state === "past") card.append(element("pre", { className: "result" }, [call.result]));
  else {
    const oninput = (event) => (call.result = event.target.value);
    const ariaLabel = `Result of ${call.name}`, placeholder = "Type the tool's result.";
    card.append(element("textarea", { rows: 2, value: call.result, ariaLabel, placeholder, oninput }));
  }
  return card;
}

function drawQuestion({ content, images = [] }) {
  const row = images.length ? [element("div", { className: "images" }, images.map(drawImage))] : [];
  return element("div", { className: "user" }, [...row, content]);
}

// Returns the turn's element, and a function that brings it up to date. That function takes the
// turn's state: "streaming", "last" or "past". Only the last turn's calls wait for results.
export function drawTurn(turn, coloured) {
  if (turn.role === "user") return [drawQuestion(turn), () => {}];
  const [thoughts, answer, calls] = ["thoughts", "answer", "calls"].map((className) => element("div", { className }));
  const reasoning = element("details", { className: "reasoning" }, [element("summary", {}, ["Reasoning"]), thoughts]);
  const note = element("p", { className: "note" }, ["The reply reached its token limit."]);
  let wasThinking = false;

  function refresh(state) {
    // Reasoning is open while it is being written. In between, it stays as the user left it.
    const thinking = state === "streaming" && !textOf(turn.answer).trim() && !turn.calls.length;
    if (thinking !== wasThinking) reasoning.open = wasThinking = thinking;
    reasoning.hidden = !textOf(turn.reasoning).trim();
    fill(thoughts, turn.reasoning, coloured);
    fill(answer, turn.answer, coloured);
    calls.replaceChildren(...turn.calls.map((call) => drawCall(call, state)));
    if (state === "last" && turn.calls.some(isWhole))
      calls.append(element("button", { type: "button", className: "results primary" }, ["Send results"]));
    note.hidden = turn.finish !== "length";
    node.ariaBusy = state === "streaming";
  }

  const node = element("div", { className: "assistant" }, [reasoning, answer, calls, note]);
  return [node, refresh];
}
