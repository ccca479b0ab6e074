// The settings dialog. The key lasts as long as the tab, and the rest as long as the browser keeps it.

const NAME = "ninfer";
const VERSION = 1;

const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");
const fields = form.elements;

export const settings = { system: "", temperature: "", thinking: "", key: "" };

export function openSettings() {
  for (const [name, value] of Object.entries(settings)) fields[name].value = value;
  if (!dialog.open) dialog.showModal();
}

export function offerKeyField() {
  document.getElementById("key-field").hidden = false;
}

// A browser may forbid storage. The settings then last until the page is left.
function load(storage) {
  try {
    const { version, ...values } = JSON.parse(window[storage].getItem(NAME));
    return version === VERSION ? values : {};
  } catch {
    return {};
  }
}

function save(storage, values) {
  try {
    window[storage].setItem(NAME, JSON.stringify({ version: VERSION, ...values }));
  } catch {}
}

form.addEventListener("submit", () => {
  for (const name of Object.keys(settings)) settings[name] = fields[name].value;
  const { key, ...lasting } = settings;
  save("localStorage", lasting);
  save("sessionStorage", { key });
});
document.getElementById("open-settings").addEventListener("click", openSettings);
document.getElementById("cancel-settings").addEventListener("click", () => dialog.close());

Object.assign(settings, load("localStorage"), load("sessionStorage"));
if (settings.key) offerKeyField();
