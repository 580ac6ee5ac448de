// Calls to the server. Paths are relative, so the page works behind a proxy's prefix too.
import { byId } from "./dom.js";
import { saveSettings, settings } from "./storage.js";

let login; // the question for a key that is open, which all requests share

// Resolves to whether a key was entered.
function askForKey() {
  login ??= new Promise((resolve) => {
    const dialog = byId("login");
    const field = dialog.querySelector("input");
    byId("login-reason").textContent = settings.key
      ? "It did not accept the last one."
      : "The key stays in this browser.";
    field.value = dialog.returnValue = "";
    dialog.onclose = () => {
      login = undefined;
      if (dialog.returnValue) {
        saveSettings({ key: field.value.trim() });
      }
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return login;
}

// A header holds bytes, one for each character.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function request(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (settings.key) {
      headers.Authorization = `Bearer ${asHeader(settings.key)}`;
    }
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) {
      return response;
    }
    if (response.status !== 401 || !(await askForKey())) {
      const { error } = await response.json().catch(() => ({}));
      throw new Error(error?.message ?? error ?? `The server answered with ${response.status}.`);
    }
  }
}

export const getJson = async (path) => (await request(path)).json();

// Yields the chunks of a chat completion.
export async function* streamChat(body, signal) {
  const whole = { ...body, stream: true, stream_options: { include_usage: true } };
  const options = { method: "POST", body: JSON.stringify(whole), signal };
  const response = await request("v1/chat/completions", options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) {
      throw new Error("The connection ended before the answer did.");
    }
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") {
        return;
      }
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) {
        throw new Error(chunk.error.message);
      }
      yield chunk;
    }
  }
}
