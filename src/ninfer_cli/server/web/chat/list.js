// The list of chats, with the buttons that export and delete them. On a narrow screen it is a drawer.

import { byId, button, node, patch, say } from "../tree.js";
import { currentChat, findChat, newChat, on, removeChat, summaries } from "./library.js";
import { exportOf } from "./messages.js";

const DOWNLOAD_MS = 60_000;

const [nav, list, toggle, shade, fresh] = byId("chats", "chat-list", "toggle-chats", "shade", "new-chat");
const [dialog, doomed, complaint, field] = byId("deletion", "deletion-title", "complaint", "message");

let rows = [];
let drawn = "";

function draw() {
  const shown = summaries().map(({ id, title }) => ({ id, title, open: id === currentChat().id }));
  if (drawn === (drawn = JSON.stringify(shown))) return;
  const before = rows;
  patch(list, before, (rows = shown.map(row)));
}

function row({ id, title, open }) {
  const link = node("a", [title], { href: `#${id}`, title, ...(open && { "aria-current": "page" }) });
  const tool = (name) => button("", { name, value: id, title: name, "aria-label": `${name} ${title}` });
  return node("li", [link, tool("Export"), tool("Delete")]);
}

async function download(id) {
  try {
    const chat = await findChat(id);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await exportOf(chat));
    link.download = `${chat.summary.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "Chat"}.json`;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_MS);
  } catch (error) {
    showDrawer(false);
    say(complaint, `The chat was not exported. ${error.message}`);
  }
}

function confirmDeletion(id, title) {
  doomed.textContent = title;
  dialog.querySelector("form").onsubmit = ({ submitter }) => {
    if (submitter.name === "delete") removeChat(id);
  };
  dialog.showModal();
}

function showDrawer(open) {
  nav.classList.toggle("open", open);
  toggle.setAttribute("aria-expanded", open);
}

on("list", draw);
list.addEventListener("click", ({ target }) => {
  if (target.name === "Export") download(target.value);
  else if (target.name === "Delete") confirmDeletion(target.value, target.parentNode.firstChild.textContent);
  else if (target.href) showDrawer(false);
});
fresh.addEventListener("click", () => {
  newChat();
  showDrawer(false);
  field.focus();
});
toggle.addEventListener("click", () => showDrawer(!nav.classList.contains("open")));
shade.addEventListener("click", () => showDrawer(false));
document.addEventListener("keydown", ({ key }) => key === "Escape" && !dialog.open && showDrawer(false));
