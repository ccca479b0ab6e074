// The API key, which lasts as long as the tab, and the dialog that asks for it.

import { load, store } from "./stored.js";
import { byId, say } from "./tree.js";

const [dialog, problem, opener, cancel] = byId("key", "key-problem", "open-key", "cancel-key");
const form = dialog.querySelector("form");

let key = load("sessionStorage").key ?? "";

export function apiKey() {
  return key;
}

export function onKeyEntered(listener) {
  form.addEventListener("submit", listener);
}

// The dialog opens by itself once, and stays open until the server takes a key.
export function askForKey() {
  say(problem, key && "The server refused this key.");
  if (opener.hidden) open();
  opener.hidden = false;
}

export function keyNotChecked(reason) {
  say(problem, reason);
}

export function keyAccepted() {
  opener.hidden = true;
  dialog.close();
}

function open() {
  form.elements.key.value = key;
  dialog.showModal();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  key = form.elements.key.value.trim();
  say(problem, "");
  try {
    store("sessionStorage", { key });
  } catch {} // The page then asks again after a reload.
});
opener.addEventListener("click", open);
cancel.addEventListener("click", () => dialog.close());
