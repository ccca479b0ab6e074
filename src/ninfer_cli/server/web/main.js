// Asks the server how it is every second, and shows the answer: plots, loading progress, or what is wrong.

import { fetchStats } from "./api.js";
import { offerAttachments } from "./attachments.js";
import { setServerReady } from "./chat.js";
import { number, sentence } from "./format.js";
import { plotStats } from "./plots.js";
import { offerKeyField, openSettings, settings } from "./settings.js";

const POLL_MS = 1000;
const STATES = { ready: "Ready", loading: "Loading", locked: "Key needed", offline: "Offline" };

const [state, notice, noticeText, loading, model] = ["state", "notice", "notice-text", "loading", "model"].map((id) =>
  document.getElementById(id),
);
let refusedKey = null; // It is not sent again, so the dialog opens once and the server's log stays quiet.

async function poll() {
  const { key } = settings;
  if (key === refusedKey) return;
  refusedKey = null;
  try {
    const stats = await fetchStats(key);
    if (model.textContent !== stats.model) model.textContent = stats.model;
    document.title = `${stats.model} · ninfer`;
    plotStats(stats);
    offerAttachments(stats.capacity);
    showState("ready");
  } catch (error) {
    if (error.status === 401) askForKey(key);
    else if (error.details?.code === "model_loading") showLoading(error.details.progress ?? {});
    else showState("offline", sentence(error.message));
  }
}

function askForKey(refused) {
  refusedKey = refused;
  showState("locked", `The server ${refused ? "refused this" : "wants its"} API key. Enter it under Settings.`);
  offerKeyField();
  openSettings();
}

function showLoading({ stage, done, total, unit }) {
  const inGigabytes = `${number(done / 1e9, 1)} of ${number(total / 1e9, 1)} GB`;
  const amount = !total ? "" : `: ${unit === "B" ? inGigabytes : `${number(done)} of ${number(total)} ${unit}`}`;
  showState("loading", sentence(stage || "loading the model") + amount);
  if (total) loading.value = done / total;
  else loading.removeAttribute("value");
}

function showState(name, message = "") {
  if (document.body.dataset.state !== name) state.textContent = STATES[name];
  document.body.dataset.state = name;
  notice.hidden = !message;
  noticeText.textContent = message;
  loading.hidden = name !== "loading";
  setServerReady(name === "ready");
}

document.getElementById("address").textContent = new URL("v1", location.href);
for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
