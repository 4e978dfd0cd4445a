// Renders Markdown. marked only parses it: its tokens become elements and text nodes here, so HTML
// in a reply stays text, and an image becomes a link that loads nothing.

import { element } from "./dom.js";
import { Lexer } from "./marked.js";

const TAGS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;

export function markdown(text) {
  try {
    return nodesOf(Lexer.lex(text));
  } catch {
    return [element("p", "", text)]; // nested too deeply for the stack
  }
}

const nodesOf = (tokens) => tokens.flatMap(nodeOf);

function nodeOf(token) {
  const inner = () => nodesOf(token.tokens);
  switch (token.type) {
    case "heading":
      return element(`h${Math.min(6, token.depth + 3)}`, "", ...inner());
    case "code":
      return element("pre", "", element("code", "", token.text));
    case "codespan":
      return element("code", "", token.text);
    case "list":
      return list(token);
    case "table":
      return table(token);
    case "link":
    case "image":
      return link(token);
    case "br":
    case "hr":
      return element(token.type, "");
    case "text":
    case "escape":
      return token.tokens ? inner() : token.text;
    case "space":
      return token.raw;
    case "html":
      return token.block ? element("p", "", token.raw) : token.raw;
    default:
      return token.type in TAGS ? element(TAGS[token.type], "", ...inner()) : token.raw;
  }
}

function list({ ordered, start, items }) {
  const rows = items.map((item) => element("li", "", ...nodesOf(item.tokens)));
  if (!ordered) return element("ul", "", ...rows);
  const node = Object.assign(element("ol", "", ...rows), { start });
  node.style.paddingLeft = `${String(start + items.length - 1).length + 2}ch`; // for its numbers
  return node;
}

function table({ header, rows, raw }) {
  // Markdown drops the cells that a row has beyond the header's.
  const cellsIn = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/).length;
  if (raw.split("\n").some((line) => cellsIn(line) > header.length)) return element("pre", "", raw);
  const row = (tag, cells) =>
    element("tr", "", ...cells.map((cell) => element(tag, "", ...nodesOf(cell.tokens))));
  const node = element("table", "", row("th", header), ...rows.map((cells) => row("td", cells)));
  return element("div", "wide", node);
}

function link({ type, href, tokens, text, raw }) {
  if (!SAFE_LINK.test(href)) return raw;
  const anchor = element("a", "", ...(type === "link" ? nodesOf(tokens) : [text || href]));
  return Object.assign(anchor, { href, title: href, target: "_blank", rel: "noreferrer" });
}
