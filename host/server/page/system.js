// The second view: throughput, loaded models, devices and plugins, read once a second.
import { byId, element, formatCount, notify } from "./dom.js";
import { getJson, request } from "./server.js";

const CHART_SECONDS = 60;

let visit; // stands for the time since the view was opened

function formatBytes(bytes) {
  const mebibytes = bytes / 2 ** 20;
  return mebibytes < 1000
    ? `${formatCount(mebibytes, mebibytes < 10 ? 1 : 0)} MiB`
    : `${formatCount(mebibytes / 1024, 1)} GiB`;
}

async function readMetrics() {
  const text = await (await request("metrics")).text();
  const samples = [...text.matchAll(/^backplane_(\w+) (\S+)$/gm)];
  const metrics = Object.fromEntries(samples.map(([, name, value]) => [name, Number(value)]));
  return { ...metrics, seconds: performance.now() / 1000 };
}

function showThroughput(now, before, rates) {
  const seconds = now.seconds - before.seconds;
  const rate = (count) => (seconds > 0 ? Math.max(count(now) - count(before), 0) / seconds : 0);
  const generated = rate((metrics) => metrics.generated_tokens_total);
  const prompts = rate((metrics) => metrics.prompt_tokens_total - metrics.cached_tokens_total);
  byId("generated-rate").textContent = formatCount(generated, generated < 100 ? 1 : 0);
  byId("prompt-rate").textContent = formatCount(prompts);
  byId("running").textContent = now.requests_running;
  byId("waiting").textContent = now.requests_waiting;

  rates.push(generated);
  rates.shift();
  const peak = Math.max(...rates);
  const points = rates.map((value, x) => `${x},${98 - (94 * value) / (peak || 1)}`).join(" ");
  const [area, line] = byId("chart").children;
  line.setAttribute("points", points);
  area.setAttribute("points", `0,100 ${points} ${CHART_SECONDS - 1},100`);
  byId("chart-scale").textContent = `The last minute, with a peak of ${formatCount(peak)} tokens/s`;
}

function row({ name, badge, tone = "", figure, lines, meter }) {
  const title = element(
    "div",
    { className: "title" },
    element("strong", {}, name),
    badge && element("span", { className: `badge ${tone}` }, badge),
    element("span", { className: "figure" }, figure),
  );
  const texts = lines.filter(Boolean).map((text) => element("p", { className: "faint" }, text));
  const bar = meter && element("progress", { ...meter, ariaLabel: `Memory in use on ${name}` });
  return element("li", {}, title, ...texts, bar);
}

// A list that has not changed is left alone, so that its text can be selected.
function showRows(id, rows, whenEmpty) {
  const list = byId(id);
  if (list.source !== JSON.stringify(rows)) {
    list.source = JSON.stringify(rows);
    const empty = element("li", { className: "faint" }, whenEmpty);
    list.replaceChildren(...(rows.length ? rows.map(row) : [empty]));
  }
}

function describeModel(model) {
  const minutes = Math.ceil(model.expires_in / 60);
  const facts = [
    `${model.details.family} ${model.details.parameter_size} ${model.details.quantization_level}`,
    `on ${model.devices.join(", ")}`,
    `context of ${formatCount(model.context_length)} tokens`,
    model.expires_in !== null && `unloads after ${minutes} min idle`,
  ];
  const badge = model.requests ? "busy" : "";
  const lines = [facts.filter(Boolean).join(" · ")];
  return { name: model.name, badge, tone: "good", figure: formatBytes(model.size), lines };
}

function describeDevice(device, inUse) {
  const { id, memory_total: total, memory_used: used, same_as: sameAs } = device;
  const hasMemory = total > 0 && (!sameAs || inUse.includes(id));
  return {
    name: id,
    badge: inUse.includes(id) ? "in use" : device.default ? "default" : "",
    tone: inUse.includes(id) ? "good" : "",
    figure: hasMemory ? `${formatBytes(used)} of ${formatBytes(total)}` : "",
    lines: [device.description, sameAs && `The same hardware as ${sameAs}`],
    meter: hasMemory && { max: total, value: used },
  };
}

function showDevices({ devices, unused_cards: cards, plugins, in_use: inUse }) {
  const unused = cards.map(({ description, reason, hint }) => {
    return { name: description, badge: "unused", tone: "bad", lines: [reason, hint] };
  });
  showRows("devices", [...devices.map((device) => describeDevice(device, inUse)), ...unused]);
  const rows = plugins.map(({ name, status, reason, hint }) => {
    return { name, badge: status, tone: status === "active" ? "good" : "", lines: [reason, hint] };
  });
  showRows("plugins", rows, "No plugin was found.");
}

export async function showSystem() {
  const own = (visit = {});
  const rates = Array(CHART_SECONDS).fill(0);
  for (let before; visit === own; await new Promise((done) => setTimeout(done, 1000))) {
    try {
      const paths = ["api/ps", "devices"];
      const [metrics, loaded, devices] = await Promise.all([readMetrics(), ...paths.map(getJson)]);
      showThroughput(metrics, before ?? metrics, rates);
      showRows("loaded", loaded.models.map(describeModel), "A model is loaded when it is asked for.");
      showDevices(devices);
      before = metrics;
      notify("");
    } catch (error) {
      notify(error.message);
    }
  }
}

export function hideSystem() {
  visit = undefined;
}
