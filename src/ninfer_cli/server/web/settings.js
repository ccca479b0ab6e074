// The settings and their dialog. Each is a string, and an empty one leaves the choice to the server.

import { load, store, whyNotStored } from "./stored.js";
import { byId, say } from "./tree.js";

const [dialog, cancel, problem] = byId("settings", "cancel-settings", "settings-problem");
const form = dialog.querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const numbers = fields.filter((field) => field.type === "number"); // Each has the name of a field of a request.

export const settings = { ...Object.fromEntries(fields.map(({ name }) => [name, ""])), model: "", plots: "" };

let opened = {}; // The settings as the dialog first showed them.
let defaults = {};

export function changeSettings(changes) {
  Object.assign(settings, changes);
  try {
    store("localStorage", changes);
    say(problem, "");
  } catch (error) {
    say(problem, `Settings are not being saved, and will last only until you leave this page. ${whyNotStored(error)}`);
  }
}

export function requestSettings() {
  const set = numbers.filter(({ name }) => settings[name] !== "").map(({ name }) => [name, Number(settings[name])]);
  return { ...Object.fromEntries(set), ...(settings.thinking && { enable_thinking: settings.thinking === "on" }) };
}

// `props` is a promise of the answer of /props.
export async function openSettings(props) {
  opened = { ...settings };
  for (const field of fields) field.value = settings[field.name];
  dialog.showModal();
  defaults = (await props.catch(() => null))?.default_generation_settings.params ?? {};
  showDefaults();
}

// They are those for the server's own choice of thinking, so they may not hold for another.
function showDefaults() {
  for (const field of numbers) {
    const known = !form.elements.thinking.value && field.name !== "seed" && field.name in defaults;
    field.placeholder = known ? Number(defaults[field.name].toFixed(4)) : "Default";
  }
}

form.addEventListener("submit", () => {
  const changed = fields.filter(({ name, value }) => value !== opened[name]);
  changeSettings(Object.fromEntries(changed.map(({ name, value }) => [name, value])));
});
form.elements.thinking.addEventListener("change", showDefaults);
cancel.addEventListener("click", () => dialog.close());
addEventListener("storage", () => Object.assign(settings, load("localStorage")));

Object.assign(settings, load("localStorage"));
showDefaults();
