// Markdown as nodes. Only marked's lexer is used, so no HTML is ever made or parsed.

import { fill, h } from "./dom.js";
import { Lexer } from "./vendor/marked.js";
import { copyButton, longText } from "./widgets.js";

// Past these lengths text is shown as it is, since some inputs cost the lexer quadratic time.
const MAX_DOCUMENT = 300_000;
const MAX_PARAGRAPH = 10_000;

const PROTOCOLS = ["http:", "https:", "mailto:"];
const ENTITIES = new Map(
  Object.entries({
    amp: "&",
    lt: "<",
    gt: ">",
    quot: '"',
    apos: "'",
    nbsp: "\u00a0",
    ndash: "–",
    mdash: "—",
  }),
);

class BoundedLexer extends Lexer {
  inlineTokens(text, tokens = []) {
    if (text.length <= MAX_PARAGRAPH) return super.inlineTokens(text, tokens);
    tokens.push({ type: "escape", text });
    return tokens;
  }
}

function lex(text) {
  try {
    return new BoundedLexer({ gfm: true, breaks: true }).lex(text);
  } catch {
    return [{ type: "html", block: true, raw: text, text }]; // Nested deeper than the stack allows.
  }
}

const decoded = (text) => text.replace(/&(\w+);/g, (whole, name) => ENTITIES.get(name) ?? whole);

function link(address, content) {
  const url = URL.canParse(address) && new URL(address);
  if (!PROTOCOLS.includes(url.protocol)) return content;
  return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, content);
}

function table({ header, rows }) {
  const row = (tag, cells) =>
    h(
      "tr",
      cells.map((cell) => h(`${tag}.${cell.align ?? "left"}`, inside(cell))),
    );
  const body = h(
    "tbody",
    rows.map((cells) => row("td", cells)),
  );
  return h(".table", { tabIndex: 0 }, h("table", h("thead", row("th", header)), body));
}

function codeBlock({ lang, text }) {
  const caption = h(
    "figcaption",
    h("span", lang?.split(/\s/)[0]),
    copyButton("Copy code", () => text),
  );
  return h("figure.code", caption, h("pre", { tabIndex: 0 }, h("code", text)));
}

const inside = (token) => token.tokens.map(build);

const BUILDERS = {
  blockquote: (token) => h("blockquote", inside(token)),
  br: () => h("br"),
  checkbox: ({ checked }) => h("input", { type: "checkbox", checked, disabled: true, "aria-label": "Done" }),
  code: codeBlock,
  codespan: (token) => h("code", token.text),
  def: () => null,
  del: (token) => h("del", inside(token)),
  em: (token) => h("em", inside(token)),
  heading: (token) => h(`h${Math.min(token.depth + 1, 6)}`, inside(token)), // The page has the h1.
  hr: () => h("hr"),
  html: (token) => (token.block ? h("p.verbatim", token.text.trimEnd()) : token.text),
  // Fetching an image would send its address, and whatever a prompt injection put there, to a stranger.
  image: (token) => link(token.href, `Image: ${token.text || token.href}`),
  link: (token) => (token.autolink ? link(token.href, token.text) : link(decoded(token.href), inside(token))),
  list: ({ ordered, start, items }) =>
    ordered ? h("ol", { start }, items.map(build)) : h("ul", items.map(build)),
  list_item: (token) => h("li", inside(token)),
  paragraph: (token) => h("p", { dir: "auto" }, inside(token)),
  space: () => null,
  strong: (token) => h("strong", inside(token)),
  table,
  text: (token) => (token.tokens ? inside(token) : token.escaped ? token.text : decoded(token.text)),
};

const build = (token) => (BUILDERS[token.type] ? BUILDERS[token.type](token) : token.text);

/** A document that can grow. Finished blocks keep their nodes, so a delta costs only the last blocks. */
export function markdownView() {
  const element = h(".markdown");
  let settled = ""; // The source of the blocks that later text cannot change.
  let open = []; // The nodes of the others.

  function update(text, live) {
    const source = text.replace(/\r\n?/g, "\n");
    if (source.length > MAX_DOCUMENT) {
      settled = "";
      return fill(element, longText("p.verbatim", source));
    }
    // A link can be defined in any block, so only the whole document can resolve it.
    const hasDefinitions = !live && /^ {0,3}\[[^\]\n]{1,999}\]:/m.test(source);
    if (!settled || !source.startsWith(settled) || hasDefinitions) {
      settled = "";
      fill(element);
    }
    for (const node of open) node.remove();
    const tokens = lex(source.slice(settled.length));
    // The last block is unfinished, and may yet turn out to be part of the one before it.
    const starts = tokens.flatMap((token, index) => (token.type === "space" ? [] : [index]));
    let split = starts.at(-2) ?? 0;
    const finished = tokens.slice(0, split).reduce((raw, token) => raw + token.raw, "");
    if (source.startsWith(finished, settled.length)) settled += finished;
    else split = 0;
    const blocks = tokens.map(build);
    open = blocks.slice(split).filter(Boolean);
    for (const block of blocks) if (block) element.append(block);
  }

  return { element, update };
}
