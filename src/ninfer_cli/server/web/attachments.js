// The images and videos that go with the next message: chosen, pasted or dropped.

import { build, node } from "./tree.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|webm|mkv|avi|ts)$/i; // Some systems give these no type.

const [tray, button, picker, complaint, composer] = ["tray", "attach", "picker", "complaint", "composer"].map((id) =>
  document.getElementById(id),
);

let attached = []; // Each is { file, kind, url }, with a URL for its preview.
let sent = [];
let mostBytes = 0; // Of a request. 0 while the server takes only text.
let changed = () => {};

export function offerAttachments({ vision, max_request_mib: mib }) {
  mostBytes = vision ? mib * 2 ** 20 : 0;
  button.hidden = !vision;
}

export function onAttachmentsChange(listener) {
  changed = listener;
}

export function hasAttachments() {
  return attached.length > 0;
}

export function takeAttachments() {
  const taken = attached;
  sent.push(...taken);
  show([]);
  return taken;
}

export function handBack(items) {
  sent = sent.filter((item) => !items.includes(item));
  show([...items, ...attached]);
}

export function forgetSent() {
  for (const { url } of sent.splice(0)) URL.revokeObjectURL(url);
}

export function preview({ file, kind, url }, playable = false) {
  const video = { src: url, preload: "metadata", "aria-label": file.name, ...(playable && { controls: "" }) };
  const element = build(kind === "image" ? node("img", [], { src: url, alt: file.name }) : node("video", [], video));
  element.title = file.name;
  // The server reads some formats that browsers do not.
  element.addEventListener("error", () => element.replaceWith(build(node("span", [file.name], { class: "file" }))));
  return element;
}

// A message's content. Browsers show a refusal of a large body as a broken connection, so its size is checked here.
export async function contentOf(items, text, history) {
  if (!items.length) return text;
  const bytes = items.reduce((sum, { file }) => sum + (file.size * 4) / 3, JSON.stringify([history, text]).length);
  if (mostBytes && bytes > mostBytes) {
    throw new Error(`This chat would be over the server's ${mostBytes / 2 ** 20} MiB. Attach less, or start a new chat.`);
  }
  const parts = await Promise.all(items.map(part));
  return text ? [...parts, { type: "text", text }] : parts;
}

function part({ file, kind }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: `${kind}_url`, [`${kind}_url`]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}

function kindOf({ type, name }) {
  if (type.startsWith("image/")) return "image";
  return type.startsWith("video/") || VIDEO_NAME.test(name) ? "video" : null;
}

function add(files) {
  if (!mostBytes) return complain("This server takes only text. Start it with --vision for images and video.");
  const items = files.filter(kindOf).map((file) => ({ file, kind: kindOf(file), url: URL.createObjectURL(file) }));
  show([...attached, ...items]);
  const other = files.find((file) => !kindOf(file));
  if (other) complain(`${other.name} is neither an image nor a video.`);
  composer.elements.message.focus();
}

function show(items) {
  attached = items;
  tray.replaceChildren(...items.map(card));
  complain("");
  changed();
}

function card(item) {
  const remove = build(node("button", ["×"], { type: "button", "aria-label": `Remove ${item.file.name}` }));
  remove.addEventListener("click", () => {
    URL.revokeObjectURL(item.url);
    show(attached.filter((other) => other !== item));
    composer.elements.message.focus();
  });
  const element = build(node("li"));
  element.append(preview(item), remove);
  return element;
}

function complain(message) {
  complaint.textContent = message;
  complaint.hidden = !message;
}

button.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  add([...picker.files]);
  picker.value = ""; // Or the same file could not be chosen again.
});
composer.addEventListener("input", ({ target }) => target === picker || complain(""));
composer.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  const isText = types.includes("text/plain") && types.includes("text/html"); // Office adds an image of its text.
  if (!mostBytes || !files.length || isText) return;
  event.preventDefault();
  add([...files]);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  composer.classList.toggle("dropping", mostBytes > 0);
});
document.addEventListener("dragleave", () => composer.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  composer.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // The browser would leave the chat to show the file.
  add([...event.dataTransfer.files]);
});
