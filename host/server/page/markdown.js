// Shows a model's Markdown. Three things keep it from running or fetching anything: HTML is read as
// text, the result is sanitized, and the page has a content security policy.
import { copyButton, element } from "./dom.js";

const { marked, DOMPurify, hljs } = window;

const TAGS =
  "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul";

// Colouring a longer block would stall the stream.
const MAX_HIGHLIGHTED = 50_000;

const sanitize = (html, attributes) =>
  DOMPurify.sanitize(html, {
    ALLOWED_TAGS: TAGS.split(" "),
    ALLOWED_ATTR: attributes,
    ALLOW_DATA_ATTR: false,
    ALLOW_ARIA_ATTR: false,
    RETURN_DOM_FRAGMENT: true,
  });

marked?.use({
  headerIds: false,
  mangle: false,
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: { checkbox: (box) => ((box.checked ?? box) ? "☑ " : "☐ ") },
});

// An image becomes a link to it.
function turnImageIntoLink(token) {
  if (token.type === "image") {
    const text = token.text || "image";
    Object.assign(token, { type: "link", tokens: [{ type: "text", raw: text, text }] });
  }
}

function decorateCode(code) {
  const language = code.className.replace("language-", "");
  const text = code.textContent;
  code.className = "";
  if (hljs?.getLanguage(language) && text.length <= MAX_HIGHLIGHTED) {
    // Version 10 changed the order of the arguments.
    const { value } = hljs.highlightElement
      ? hljs.highlight(text, { language, ignoreIllegals: true })
      : hljs.highlight(language, text, true);
    code.replaceChildren(sanitize(value, ["class"]));
  }
  const pre = code.parentElement;
  const bar = element("div", { className: "bar" }, language || "text");
  bar.append(copyButton("Copy the code", () => text));
  const frame = element("div", { className: "code" }, bar);
  pre.replaceWith(frame);
  frame.append(pre);
}

function renderBlock(token) {
  marked.walkTokens([token], turnImageIntoLink);
  const html = marked.parser([token], marked.defaults);
  const block = element("div", {}, sanitize(html, ["align", "class", "href", "start", "title"]));
  for (const link of block.querySelectorAll("a")) {
    if (/^(https?:\/\/|mailto:)/i.test(link.getAttribute("href"))) {
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
    } else {
      link.replaceWith(...link.childNodes);
    }
  }
  block.querySelectorAll("pre > code").forEach(decorateCode);
  return Object.assign(block, { source: token.raw });
}

// Only the blocks that have changed are made again, so a selection survives a stream.
export function renderMarkdown(container, text) {
  if (!marked || !DOMPurify?.isSupported) {
    container.replaceChildren(element("p", { className: "plain" }, text));
    return;
  }
  const tokens = marked.lexer(text, marked.defaults).filter((token) => token.type !== "space");
  const shown = [...container.children];
  const changed = shown.findIndex((block, index) => block.source !== tokens[index]?.raw);
  const kept = changed < 0 ? shown.length : changed;
  shown.slice(kept).forEach((block) => block.remove());
  container.append(...tokens.slice(kept).map(renderBlock));
}
