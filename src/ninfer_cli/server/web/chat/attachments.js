// The images and videos that go with the next message: chosen, pasted or dropped.

import { server } from "../server.js";
import { byId, say } from "../tree.js";
import { newId } from "./chat.js";
import { currentChat, on } from "./library.js";
import { card } from "./previews.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|webm|mkv|avi|ts)$/i; // Some systems give these no type.

const [tray, button, picker, complaint, composer] = byId("tray", "attach", "picker", "complaint", "composer");

let drawn = null; // The ids of the files in the tray.
let changed = () => {};

export function onAttachmentsChange(listener) {
  changed = listener;
}

export function drawAttachments() {
  button.hidden = !server.capacity.vision;
  const { files } = currentChat().draft;
  if (drawn === (drawn = files.map(({ id }) => id).join())) return;
  tray.replaceChildren(...files.map((file) => card(file, () => remove(file))));
}

function kindOf({ type, name }) {
  if (type.startsWith("image/")) return "image";
  return type.startsWith("video/") || VIDEO_NAME.test(name) ? "video" : null;
}

function refusalOf(file) {
  const { vision, max_request_mib: mib } = server.capacity;
  if (!vision) return "This server takes only text. Start it with --vision for images and video.";
  if (!kindOf(file)) return `${file.name} is neither an image nor a video.`;
  return (file.size * 4) / 3 > mib * 2 ** 20 ? `${file.name} would be over the server's ${mib} MiB.` : "";
}

function add(files) {
  const { draft, blobs } = currentChat();
  for (const file of files.filter((each) => !refusalOf(each))) {
    const id = newId();
    blobs.set(id, file);
    // A chosen file is read from the disk for every request, so a copy takes its place. A failure shows on sending.
    file.arrayBuffer().then((bytes) => blobs.set(id, new Blob([bytes], { type: file.type })), () => {});
    draft.files.push({ id, name: file.name, kind: kindOf(file) });
  }
  finish(files.map(refusalOf).find(Boolean) ?? "");
}

function remove({ id }) {
  const { draft } = currentChat();
  draft.files = draft.files.filter((file) => file.id !== id);
  finish("");
}

function finish(refusal) {
  say(complaint, refusal);
  changed();
  composer.elements.message.focus();
}

on("open", () => (drawn = null));
button.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  add([...picker.files]);
  picker.value = ""; // Or the same file could not be chosen again.
});
composer.addEventListener("input", ({ target }) => target === picker || say(complaint, ""));
composer.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  const isText = types.includes("text/plain") && types.includes("text/html"); // Office adds an image of its text.
  if (!server.capacity.vision || !files.length || isText) return;
  event.preventDefault();
  add([...files]);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  composer.classList.toggle("dropping", Boolean(server.capacity.vision));
});
document.addEventListener("dragleave", () => composer.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  composer.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // The browser would leave the chat to show the file.
  add([...event.dataTransfer.files]);
});
