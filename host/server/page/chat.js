// The conversation that is shown, and the answer that is being written.
import { byId, element, fitToText, iconButton, notify, submitOnEnter } from "./dom.js";
import { assistantMessage, thumbnail, userMessage } from "./messages.js";
import { streamChat } from "./server.js";
import { saveConversation, settings } from "./storage.js";

const NUMBERS = "temperature top_k top_p min_p repeat_penalty presence_penalty max_tokens seed";
const SAVE_INTERVAL_MS = 1000;
const PAINT_INTERVAL_MS = 50;

// Models see no more than this, and a request of several photographs would pass the server's limit.
const MAX_IMAGE_SIDE = 2048;

const [input, scroller, list] = ["input", "scroller", "messages"].map(byId);

let conversation;
let attachments = [];
let onSaved;

// Answers go on while another conversation is shown. Each has its conversation and a way to stop.
const underWay = new Map();

// A turn that the server refused is left out, or it would be refused again with every later one.
function requestBody(messages) {
  const isRefusal = (message) => message?.error && !message.content;
  const sent = messages
    .filter((message, index) => !isRefusal(message) && !isRefusal(messages[index + 1]))
    .map(({ role, content, reasoning, images }) => {
      if (!images?.length) {
        return { role, content, reasoning_content: reasoning || undefined };
      }
      const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
      return { role, content: [...parts, { type: "text", text: content }] };
    });
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const body = { model: byId("model").value, messages: [...system, ...sent] };
  for (const name of NUMBERS.split(" ").filter((key) => settings[key])) {
    body[name] = Number(settings[name]);
  }
  if (settings.reasoning) {
    body.chat_template_kwargs = { enable_thinking: settings.reasoning === "on" };
  }
  return body;
}

async function save(saved) {
  await saveConversation(saved);
  onSaved();
}

function showButtons() {
  const isWriting = underWay.has(conversation.id);
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = isWriting;
  byId("stop").hidden = !isWriting;
  list.classList.toggle("writing", isWriting);
  if (hadFocus) {
    byId(isWriting ? "stop" : "send").focus();
  }
}

// Follows the text only while the reader is at its end.
function paintAnswer(answered) {
  if (answered === conversation) {
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
    list.lastChild.update(underWay.has(answered.id));
    showButtons();
    if (follows) {
      scroller.scrollTop = scroller.scrollHeight;
    }
  }
}

function showMessages() {
  const { messages } = conversation;
  const views = messages.map((message, index) =>
    message.role === "user"
      ? userMessage(message, (content) =>
          answer([...messages.slice(0, index), { ...message, content }]),
        )
      : assistantMessage(message, () => answer(messages.slice(0, index))),
  );
  list.replaceChildren(...views);
  byId("welcome").hidden = messages.length > 0;
  views.at(-1)?.update(underWay.has(conversation.id));
  showButtons();
  scroller.scrollTop = scroller.scrollHeight;
}

// The server tells the speed at the end, so that of an answer that is stopped is measured here.
async function receive(body, message, signal, onProgress) {
  let first;
  for await (const chunk of streamChat(body, signal)) {
    const [choice] = chunk.choices;
    message.content += choice?.delta.content ?? "";
    message.reasoning += choice?.delta.reasoning_content ?? "";
    message.ending = choice?.finish_reason ?? message.ending;
    if (chunk.timings) {
      message.timings = chunk.timings;
    } else if (choice?.delta.content || choice?.delta.reasoning_content) {
      first ??= performance.now();
      const count = message.timings?.predicted_n ?? 0;
      const seconds = Math.max(performance.now() - first, 1) / 1000;
      message.timings = { predicted_n: count + 1, predicted_per_second: count / seconds };
    }
    onProgress();
  }
}

// Makes these the conversation's messages, and asks for the answer to the last.
async function answer(messages) {
  const answered = conversation;
  if (underWay.has(answered.id)) {
    return;
  }
  const body = requestBody(messages);
  const { model } = body;
  const message = { role: "assistant", content: "", reasoning: "", model, ending: "stopped" };
  const controller = new AbortController();
  Object.assign(answered, { model, messages: [...messages, message] });
  underWay.set(answered.id, { conversation: answered, controller });
  history.replaceState(null, "", `#${answered.id}`);
  showMessages();
  if (document.activeElement === document.body) {
    input.focus();
  }
  save(answered);

  let isDirty = false;
  const painter = setInterval(() => {
    if (isDirty) {
      isDirty = false;
      paintAnswer(answered);
    }
  }, PAINT_INTERVAL_MS);
  const saver = setInterval(() => saveConversation(answered), SAVE_INTERVAL_MS);
  try {
    await receive(body, message, controller.signal, () => (isDirty = true));
  } catch (error) {
    if (!controller.signal.aborted) {
      Object.assign(message, { error: error.message, ending: "error" });
    }
  }
  [painter, saver].forEach(clearInterval);
  if (!answered.isDeleted) {
    await save(answered);
  }
  underWay.delete(answered.id);
  paintAnswer(answered);
  byId("announcer").textContent = message.content;
}

function showAttachments() {
  const views = attachments.map((url, index) => {
    const remove = () => {
      attachments.splice(index, 1);
      showAttachments();
      input.focus();
    };
    return element("div", {}, thumbnail(url), iconButton("close", "Remove the image", remove));
  });
  byId("attachments").replaceChildren(...views);
}

// Drawing applies a photograph's rotation, and leaves its location and other metadata behind.
async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_IMAGE_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL(file.type === "image/jpeg" ? file.type : "image/png", 0.95);
}

async function attach(files) {
  for (const file of [...files]) {
    try {
      attachments.push(await readImage(file));
    } catch {
      notify(`${file.name} is no image that this browser can read.`);
    }
  }
  showAttachments();
}

function send(event) {
  event.preventDefault();
  if ((input.value.trim() || attachments.length) && !underWay.has(conversation.id)) {
    const message = { role: "user", content: input.value, images: attachments };
    input.value = "";
    attachments = [];
    fitToText(input);
    showAttachments();
    answer([...conversation.messages, message]);
  }
}

const stop = () => underWay.get(conversation.id)?.controller.abort();

// `stored` is missing for a new conversation.
export function showConversation(stored) {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  conversation = underWay.get(stored?.id)?.conversation ?? stored ?? { id, messages: [] };
  showMessages();
  if (!matchMedia("(pointer: coarse)").matches) {
    input.focus();
  }
}

// Stops the answer of a conversation that is being deleted, without saving it again.
export function abandonConversation(id) {
  const writing = underWay.get(id);
  if (writing) {
    writing.conversation.isDeleted = true;
    writing.controller.abort();
  }
}

export function startChat(afterSaving) {
  onSaved = afterSaving;
  submitOnEnter(input);
  byId("composer").onsubmit = send;
  byId("stop").onclick = stop;
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = async ({ target }) => {
    await attach(target.files);
    target.value = "";
  };
  // An office program puts a picture of the copied text beside the text.
  input.onpaste = ({ clipboardData }) =>
    void (clipboardData.getData("text/plain") || attach(clipboardData.files));
  byId("chat").ondragover = (event) => event.preventDefault();
  byId("chat").ondrop = (event) => {
    if (event.dataTransfer.files.length) {
      event.preventDefault();
      attach(event.dataTransfer.files);
    }
  };
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !document.querySelector("dialog[open]")) {
      stop();
    }
  });
}
