// Shows the images and videos of a message.

import { build, button, node } from "../tree.js";
import { currentChat, on } from "./library.js";

const urls = new Map(); // By a file's id.

export function preview({ id, name, kind }, playable = false) {
  if (!urls.has(id)) urls.set(id, URL.createObjectURL(currentChat().blobs.get(id)));
  const src = urls.get(id);
  const video = { src, preload: "metadata", "aria-label": name, ...(playable && { controls: "" }) };
  const element = build(kind === "image" ? node("img", [], { src, alt: name }) : node("video", [], video));
  element.title = name;
  // The server reads some formats that browsers do not.
  element.addEventListener("error", () => element.replaceWith(build(node("span", [name], { class: "file" }))));
  return element;
}

// A small preview with a button that calls `remove`.
export function card(file, remove) {
  const element = build(node("li", [button("×", { "aria-label": `Remove ${file.name}` })]));
  element.firstChild.addEventListener("click", remove);
  element.prepend(preview(file));
  return element;
}

on("open", () => {
  for (const url of urls.values()) URL.revokeObjectURL(url);
  urls.clear();
});
