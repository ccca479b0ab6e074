// The server's models, and the choice among them.

import { currentChat, save } from "./chat/library.js";
import { changeSettings, settings } from "./settings.js";
import { byId, node, patch, setText } from "./tree.js";

const [label, picker] = byId("model", "models");

let models = [];
let options = [];

// An entry of /v1/models: the chat's own model, or else the one chosen last, or else one that is loaded.
export function chosenModel() {
  const named = (id) => models.find((model) => model.id === id);
  return named(currentChat().model) ?? named(settings.model) ?? models.find(isLoaded) ?? models[0];
}

export function showModels(listed = models) {
  models = listed;
  const id = chosenModel()?.id ?? "";
  const fresh = models.map((model) => node("option", [model.id], { value: model.id }));
  patch(picker, options, fresh);
  options = fresh;
  if (picker.value !== id) picker.value = id;
  picker.hidden = models.length < 2;
  label.hidden = !picker.hidden;
  setText(label, id);
  document.title = id ? `${id} · ninfer` : "ninfer";
}

export function onModelChosen(listener) {
  picker.addEventListener("change", listener);
}

function isLoaded(model) {
  return model.status?.value === "loaded";
}

picker.addEventListener("change", () => {
  changeSettings({ model: picker.value });
  currentChat().model = picker.value;
  save(currentChat());
});
