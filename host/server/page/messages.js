// The elements of one message.
import { copyButton, element, fitToText, formatCount, iconButton, submitOnEnter } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { stopped: "Stopped", length: "Cut at the limit of tokens" };

export const thumbnail = (url) => element("img", { src: url, alt: "An attached image" });

function editor(text, onSave, onCancel) {
  const field = element("textarea", { value: text, ariaLabel: "Edited message" });
  const buttons = element(
    "div",
    { className: "buttons" },
    element("button", { className: "primary" }, "Send"),
    element("button", { type: "button", onclick: onCancel }, "Cancel"),
  );
  const form = element("form", { className: "editor" }, field, buttons);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (field.value.trim()) {
      onSave(field.value);
    }
  };
  form.onkeydown = (event) => event.key === "Escape" && onCancel();
  submitOnEnter(field);
  return form;
}

export function userMessage(message, onEdit) {
  const edit = iconButton("edit", "Edit", () => {
    const shown = [...view.children];
    const cancel = () => {
      view.replaceChildren(...shown);
      edit.focus();
    };
    view.replaceChildren(editor(message.content, onEdit, cancel));
    const field = view.querySelector("textarea");
    fitToText(field);
    field.focus();
  });
  const view = element(
    "article",
    { className: "user", ariaLabel: "You" },
    element("div", { className: "images" }, ...message.images.map(thumbnail)),
    message.content && element("div", { className: "bubble" }, message.content),
    element("footer", {}, copyButton("Copy", () => message.content), edit),
  );
  return view;
}

function summary({ model, timings, ending }) {
  const parts = [ENDINGS[ending], model];
  if (timings?.predicted_n) {
    parts.push(`${formatCount(timings.predicted_n)}\u00a0tokens`);
    parts.push(`${formatCount(timings.predicted_per_second, 1)}\u00a0tokens/s`);
  }
  return parts.filter(Boolean).join(" · ");
}

// The view has `update`, which shows the message as it is now.
export function assistantMessage(message, onRegenerate) {
  const label = element("summary");
  const thoughts = element("div", { className: "plain" });
  const reasoning = element("details", {}, label, thoughts);
  const answer = element("div", { className: "markdown" });
  const error = element("p", { className: "error", role: "alert" });
  const facts = element("span", { className: "facts" });
  const footer = element(
    "footer",
    {},
    copyButton("Copy", () => message.content),
    iconButton("again", "Regenerate", onRegenerate),
    facts,
  );
  const properties = { className: "assistant", ariaLabel: "The model" };
  const view = element("article", properties, reasoning, answer, error, footer);
  view.update = (isWriting) => {
    view.ariaBusy = isWriting;
    reasoning.hidden = !message.reasoning;
    label.textContent = isWriting && !message.content ? "Thinking…" : "Reasoning";
    thoughts.textContent = message.reasoning.trim();
    renderMarkdown(answer, message.content);
    error.hidden = !message.error;
    error.textContent = message.error ?? "";
    footer.hidden = isWriting;
    facts.textContent = summary(message);
    facts.title = message.timings?.prompt_n
      ? `${formatCount(message.timings.prompt_n)} tokens of prompt at ` +
        `${formatCount(message.timings.prompt_per_second, 1)} tokens/s`
      : "";
  };
  view.update(false);
  return view;
}
