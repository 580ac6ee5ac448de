// What the browser keeps: the settings, and the conversations with their images.
import { notify } from "./dom.js";

const SETTINGS = "backplane-settings";

function complain(error) {
  notify(`The browser keeps nothing for this page (${error.message}), so a reload loses the chat.`);
}

function attempt(work) {
  try {
    return work();
  } catch (error) {
    complain(error);
  }
}

export const settings = attempt(() => JSON.parse(localStorage.getItem(SETTINGS))) ?? {};

export function saveSettings(changes) {
  Object.assign(settings, changes);
  attempt(() => localStorage.setItem(SETTINGS, JSON.stringify(settings)));
}

const finished = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// The list reads only the titles, which are apart from the messages.
async function openDatabase() {
  const request = indexedDB.open("backplane", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("titles", { keyPath: "id" });
    request.result.createObjectStore("conversations", { keyPath: "id" });
  };
  return finished(request);
}

let database;

async function inStore(name, mode, work) {
  try {
    database ??= openDatabase();
    const transaction = (await database).transaction(name, mode);
    transaction.onabort = () => complain(transaction.error);
    return await finished(work(transaction.objectStore(name)));
  } catch (error) {
    complain(error);
  }
}

export async function listConversations() {
  const titles = (await inStore("titles", "readonly", (store) => store.getAll())) ?? [];
  return titles.sort((a, b) => b.changed - a.changed);
}

export const loadConversation = (id) =>
  inStore("conversations", "readonly", (store) => store.get(id));

export function saveConversation(conversation) {
  const { id, messages } = conversation;
  const title = messages[0].content.trim().slice(0, 80) || "Image";
  return Promise.all([
    inStore("conversations", "readwrite", (store) => store.put(conversation)),
    inStore("titles", "readwrite", (store) => store.put({ id, title, changed: Date.now() })),
  ]);
}

export const deleteConversation = (id) =>
  Promise.all(
    ["titles", "conversations"].map((name) =>
      inStore(name, "readwrite", (store) => store.delete(id)),
    ),
  );
