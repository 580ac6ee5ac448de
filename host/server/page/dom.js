// Small helpers for making elements. Text always goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#icon-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  const properties = { type: "button", className: "icon", title: label, ariaLabel: label, onclick };
  return element("button", properties, icon(name));
}

// Browsers have the clipboard's API only for HTTPS and the loopback.
async function copy(text) {
  if (navigator.clipboard) {
    return navigator.clipboard.writeText(text);
  }
  const holder = element("textarea", { value: text, className: "unseen" });
  document.body.append(holder);
  holder.select();
  document.execCommand("copy");
  holder.remove();
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(text());
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

export function fitToText(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

// Enter submits, except on a touch screen, which has no other way to begin a line.
export function submitOnEnter(textarea) {
  textarea.addEventListener("input", () => fitToText(textarea));
  textarea.addEventListener("keydown", (event) => {
    const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (isPlainEnter && !matchMedia("(pointer: coarse)").matches) {
      event.preventDefault();
      textarea.form.requestSubmit();
    }
  });
}

// Shows a problem above the view, or hides it for "".
export function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

export const formatCount = (value, digits = 0) =>
  value.toLocaleString("en", { maximumFractionDigits: digits });
