// The Markdown that chat models write, as DOM nodes. HTML in it stays text, and images are not loaded.
import { element, table } from "./dom.js";

const INLINE = /`([^`]+)`|\*\*(.+?)\*\*|\*([^*\s][^*]*)\*|\[([^\]]+)\]\((https?:\/\/[^\s)]+)\)/g;
const ITEM = /^( *)([-*+]|\d+[.)]) +/;
const STARTS_BLOCK = /^\s*(```|#{1,6} |>|([-*+]|\d+[.)]) |$)/;
const TABLE_RULE = /^\s*\|?(\s*:?-+:?\s*\|)+[\s:-]*$/;
const DEEPEST = 8;

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", {}, code));
    else if (href) nodes.push(element("a", { href, rel: "noreferrer", target: "_blank" }, label));
    else nodes.push(element(strong ? "strong" : "em", {}, ...inline(strong ?? emphasis)));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

function takeWhile(lines, test) {
  const count = lines.findIndex((line) => !test(line));
  return lines.splice(0, count < 0 ? lines.length : count);
}

function list(lines, depth) {
  const [, indent, marker] = lines[0].match(ITEM);
  const isNumbered = (text) => /^\s*\d/.test(text);
  const node = isNumbered(marker) ? element("ol", { start: parseInt(marker) }) : element("ul");
  while (lines[0]?.match(ITEM)?.[1] === indent && isNumbered(lines[0]) === isNumbered(marker)) {
    const [first, inside] = [lines.shift().replace(ITEM, ""), `${indent}  `];
    const more = takeWhile(lines, (line) => !line.trim() || line.startsWith(inside));
    node.append(element("li", {}, ...blocks([first, ...more.map((line) => line.slice(inside.length))], depth + 1)));
  }
  return node;
}

function block(lines, depth) {
  if (depth < DEEPEST && ITEM.test(lines[0])) return list(lines, depth);
  if (depth < DEEPEST && lines[0].startsWith(">")) {
    const quoted = takeWhile(lines, (line) => line.startsWith(">")).map((line) => line.replace(/^> ?/, ""));
    return element("blockquote", {}, ...blocks(quoted, depth + 1));
  }
  const first = lines.shift();
  if (first.trim().startsWith("```")) {
    const code = takeWhile(lines, (line) => !line.trim().startsWith("```"));
    lines.shift();
    return element("pre", {}, element("code", {}, code.join("\n")));
  }
  if (/^#{1,6} /.test(first)) return element("h3", {}, ...inline(first.replace(/^#+ /, "")));
  if (/^(-{3,}|\*{3,})$/.test(first)) return element("hr");
  if (first.includes("|") && TABLE_RULE.test(lines[0] ?? "")) {
    const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|").map((cell) => inline(cell.trim()));
    return table(cells(first), takeWhile(lines, (line) => line.includes("|")).slice(1).map(cells));
  }
  return element("p", {}, ...inline([first, ...takeWhile(lines, (line) => !STARTS_BLOCK.test(line))].join("\n")));
}

function blocks(lines, depth) {
  const nodes = [];
  while (takeWhile(lines, (line) => !line.trim()) && lines.length) nodes.push(block(lines, depth));
  return nodes;
}

export const render = (text) => blocks(text.split(/\r?\n/), 0);
