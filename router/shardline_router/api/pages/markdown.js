// Renders the Markdown that chat models write. It builds elements and text nodes, and never parses
// HTML, so a model's tags stay text. Unfinished Markdown, as in a stream, is shown as far as it goes.

// A model that repeats itself must not hang the page, so nesting and spans are bounded.
const MAX_DEPTH = 12;
const INLINE = new RegExp([
  /\\(?<escaped>[\\`*_#+\-.!|~<>$])/,
  /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
  /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
  /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
  /\b(?<url>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*_])/,
  /\*\*(?=\S)(?<strong>.{1,500}?)(?<=\S)\*\*(?!\*)/,
  /(?<!\w)__(?=\S)(?<underlined>.{1,500}?)(?<=\S)__(?!\w)/,
  /(?<!\w)\*(?![\s*])(?<em>(?:\*\*[^*]{1,200}\*\*|[^*]){1,2000})(?<!\s)\*/,
  /(?<!\w)_(?![\s_])(?<slanted>[^_]{1,2000})(?<!\s)_(?!\w)/,
  /~~(?=\S)(?<del>[^~]{1,2000})~~/,
].map((pattern) => pattern.source).join("|"), "gs");
const STYLES = { strong: "strong", underlined: "strong", em: "em", slanted: "em", del: "del" };

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)])(?: {1,4}|$)/;

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// An image becomes a link too, as loading it would send its address to another host.
function link(target, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return element("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, children);
}

function span({ 0: source, groups }, depth) {
  const { escaped, code, label, target } = groups, url = groups.url ?? groups.bracketed;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code.replace(/^ (.+) $/s, "$1")]);
  if (url) return link(url, [url], source);
  if (target) return link(target, label.includes("://") ? [label] : inline(label || "image", depth + 1), source);
  const style = Object.keys(STYLES).find((name) => groups[name]);
  return element(STYLES[style], {}, inline(groups[style], depth + 1));
}

function inline(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentation = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentation(line)));
const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

// Each reader below gets the lines and a position. It returns its element and the next position.
function until(lines, at, ends) {
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}

function fence(lines, at) {
  const [, indent, marks, language] = lines[at].match(FENCE);
  const end = until(lines, at + 1, (line) => line.trim().startsWith(marks) && /^[`~]+$/.test(line.trim()));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const caption = element("figcaption", {}, [language]);
  // Browsers offer the clipboard only over HTTPS and on localhost.
  if (navigator.clipboard) caption.append(element("button", { type: "button", className: "copy" }, ["Copy"]));
  return [element("figure", {}, [caption, element("pre", {}, [element("code", {}, [code])])]), end + 1];
}

function heading(lines, at, depth) {
  const [, marks, text] = lines[at].match(HEADING);
  return [element(`h${Math.min(6, marks.length + 1)}`, {}, inline(text, depth)), at + 1];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, , start] = lines[at].match(ITEM), node = start ? element("ol", { start }) : element("ul");
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !start && !RULE.test(lines[at]); ) {
    const [marker, indent] = item;
    const end = until(lines, at + 1, (line) => line.trim() && indentation(line) < indent.length + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    node.append(element("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

function startsTable(line, next = "") {
  return line.includes("|") && next.includes("|") && cells(next).every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at, depth) {
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const sides = cells(lines[at + 1]).map((cell) => !cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right");
  const row = (line, tag) => element("tr", {}, cells(line).map((cell, column) =>
    element(tag, { className: sides[column] ?? "" }, inline(cell.replaceAll("\\|", "|"), depth))));
  const rows = [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))];
  return [element("div", { className: "wide" }, [element("table", {}, rows)]), end];
}

function paragraph(lines, at, depth) {
  const end = until(lines, at + 1, (line, index) => !line.trim() || readerFor(lines, index));
  return [element("p", {}, inline(lines.slice(at, end).join("\n"), depth)), end];
}

function readerFor(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fence;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return startsTable(line, lines[at + 1]) ? table : null;
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  for (let at = 0, node; (at = until(lines, at, (line) => line.trim())) < lines.length; nodes.push(node))
    [node, at] = (readerFor(lines, at) ?? paragraph)(lines, at, depth);
  return nodes;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}
