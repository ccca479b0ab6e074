// Asks the server how it is every second, and shows the answer: plots, loading progress, or what is wrong.

import { fetchStatus } from "./api.js";
import { drawComposer } from "./chat/composer.js";
import { on, start } from "./chat/library.js";
import "./chat/list.js";
import { number, sentence } from "./format.js";
import { apiKey, askForKey, keyAccepted, keyNotChecked, onKeyEntered } from "./key.js";
import { chosenModel, onModelChosen, showModels } from "./models.js";
import { pause } from "./pause.js";
import { plotStats, skipStats } from "./plots.js";
import { server } from "./server.js";
import { changeSettings, openSettings, settings } from "./settings.js";
import { byId, setText } from "./tree.js";

const POLL_MS = 1000;
const STATES = { ready: "Ready", unloaded: "Not loaded", loading: "Loading", locked: "Key needed", offline: "Offline" };
const UNLOADED = "This model is not loaded, so its first answer will take longer.";

const [state, notice, noticeText, loading] = byId("state", "notice", "notice-text", "loading");
const [address, settingsButton, plotsButton, plots] = byId("address", "open-settings", "toggle-plots", "plots");

let wake = () => {};

async function poll() {
  const key = apiKey();
  let listed = false; // A server that lists its models takes requests for them, and loads them if it must.
  let model, stats, problem;
  try {
    showModels((await fetchStatus("v1/models")).data);
    model = chosenModel();
    listed = Boolean(model);
    stats = await fetchStatus("stats", model?.id);
  } catch (error) {
    problem = error;
  }
  if (key !== apiKey() || (listed && model.id !== chosenModel().id)) return;
  if (problem?.status === 401) askForKey();
  else if (stats || problem.status) keyAccepted();
  else keyNotChecked(problem.message);
  if (stats) plotStats(stats);
  else skipStats();
  showState(...stateOf(problem, model));
  server.takesRequests = listed && !["locked", "offline"].includes(document.body.dataset.state);
  if (listed) server.capacity = stats?.capacity ?? { vision: model.modalities?.vision ?? true };
  drawComposer();
}

function stateOf(problem, model) {
  if (!problem) return ["ready", ""];
  if (problem.status === 401) return ["locked", `The server ${apiKey() ? "refused this" : "wants its"} API key.`];
  switch (problem.details?.code) {
    case "model_loading":
      return ["loading", showProgress(problem.details.progress ?? {})];
    case "model_not_loaded":
      return ["unloaded", sentence(model?.status?.error ?? UNLOADED)];
    default:
      return ["offline", sentence(problem.message)];
  }
}

// Moves the bar, and gives the words for it.
function showProgress({ stage, done, total, unit }) {
  if (total) loading.value = done / total;
  else loading.removeAttribute("value");
  const inGigabytes = `${number(done / 1e9, 1)} of ${number(total / 1e9, 1)} GB`;
  const amount = !total ? "" : `: ${unit === "B" ? inGigabytes : `${number(done)} of ${number(total)} ${unit}`}`;
  return sentence(stage || "loading the model") + amount;
}

function showState(name, message) {
  setText(state, STATES[name]);
  document.body.dataset.state = name;
  notice.hidden = !message;
  setText(noticeText, message);
  loading.hidden = name !== "loading";
}

// A phone has little room, so there the plots start hidden.
function showPlots() {
  plots.hidden = settings.plots ? settings.plots === "off" : matchMedia("(max-width: 32rem)").matches;
  plotsButton.setAttribute("aria-pressed", !plots.hidden);
}

plotsButton.addEventListener("click", () => {
  changeSettings({ plots: plots.hidden ? "on" : "off" });
  showPlots();
});
settingsButton.addEventListener("click", () => openSettings(fetchStatus("props", chosenModel()?.id)));
document.addEventListener("visibilitychange", skipStats);
onKeyEntered(() => wake());
onModelChosen(() => wake());
on("open", () => showModels());

address.textContent = new URL("v1", location.href);
showPlots();
start();
for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (document.hidden) skipStats();
  else await poll();
  await Promise.race([woken, pause(POLL_MS)]);
}
