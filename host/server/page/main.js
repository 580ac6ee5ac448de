// The frame around the two views: the list of conversations, the model picker and the settings.
import { abandonConversation, showConversation, startChat } from "./chat.js";
import { byId, element, iconButton, notify } from "./dom.js";
import { getJson } from "./server.js";
import * as storage from "./storage.js";
import { hideSystem, showSystem } from "./system.js";

const { settings } = storage;
const picker = byId("model");

function pickModel(...names) {
  const offered = [...picker.options].map((option) => option.value);
  picker.value = names.find((name) => offered.includes(name)) ?? offered[0];
}

async function listModels() {
  try {
    const models = (await getJson("v1/models")).data.filter((model) => !model.embeds);
    const chosen = picker.value;
    picker.replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
    pickModel(chosen, settings.model, models.find(({ status }) => status.value === "loaded")?.id);
    picker.classList.toggle("empty", models.length === 0);
    byId("welcome-text").textContent = models.length
      ? "The model runs on your server, and conversations stay in this browser."
      : "This server has no chat model. Get one with “backplane pull OWNER/REPO”, and reload.";
  } catch (error) {
    notify(error.message);
  }
}

async function removeConversation(id, title) {
  if (confirm(`Delete “${title}”?`)) {
    abandonConversation(id);
    await storage.deleteConversation(id);
    if (location.hash === `#${id}`) {
      location.hash = "";
    }
    await listConversations();
    byId("new-chat").focus();
  }
}

async function listConversations() {
  const items = (await storage.listConversations()).map(({ id, title }) => {
    const ariaCurrent = location.hash === `#${id}` ? "page" : null;
    return element(
      "li",
      {},
      element("a", { className: "row", href: `#${id}`, title, ariaCurrent }, title),
      iconButton("trash", `Delete “${title}”`, () => removeConversation(id, title)),
    );
  });
  byId("conversations").replaceChildren(...items);
}

function showMenu(isOpen) {
  document.body.classList.toggle("menu-open", isOpen);
  byId("menu").ariaExpanded = isOpen;
  if (isOpen) {
    byId("new-chat").focus();
  }
}

// The fragment of the address is "system", a conversation's id, or empty for a new conversation.
async function showView() {
  const id = location.hash.slice(1);
  const isSystem = id === "system";
  const stored = id && !isSystem ? await storage.loadConversation(id) : undefined;
  byId("chat").hidden = picker.hidden = isSystem;
  byId("system").hidden = byId("system-title").hidden = !isSystem;
  byId("system-link").ariaCurrent = isSystem ? "page" : null;
  if (isSystem) {
    byId("system").focus();
    showSystem();
  } else {
    hideSystem();
    pickModel(stored?.model, picker.value);
    showConversation(stored);
  }
  await listConversations();
}

function applyTheme() {
  document.documentElement.dataset.theme = settings.theme ?? "";
}

function editSettings() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  for (const field of form.querySelectorAll("[name]")) {
    field.value = settings[field.name] ?? "";
  }
  form.onsubmit = ({ submitter }) => {
    if (submitter.value === "save") {
      storage.saveSettings(Object.fromEntries(new FormData(form)));
      applyTheme();
      notify("");
      listModels();
    }
  };
  dialog.showModal();
}

applyTheme();
startChat(listConversations);
picker.onchange = () => storage.saveSettings({ model: picker.value });
byId("open-settings").onclick = editSettings;
byId("menu").onclick = () => showMenu(true);
byId("scrim").onclick = () => showMenu(false);
byId("sidebar").onclick = ({ target }) => void (target.closest("a") && showMenu(false));
byId("sidebar").onkeydown = ({ key }) => {
  if (key === "Escape") {
    showMenu(false);
    byId("menu").focus();
  }
};
window.onhashchange = showView;
showConversation();
await listModels();
await showView();
document.body.classList.add("ready");
