// The box to write in, which holds the open chat's draft, and the line about the context below it.

import { number } from "../format.js";
import { server } from "../server.js";
import { byId, say } from "../tree.js";
import { drawAttachments, onAttachmentsChange } from "./attachments.js";
import "./conversation.js";
import { fitHeight, sendOnEnter } from "./field.js";
import { currentChat, on, save } from "./library.js";
import { reply } from "./reply.js";

const NEARLY_FULL = 0.9;

const [form, field, send, stop, context] = byId("composer", "message", "send", "stop", "context");

export function drawComposer() {
  const { draft, hasDraft, running } = currentChat();
  if (field.value !== draft.text) {
    field.value = draft.text;
    fitHeight(field);
  }
  const focused = document.activeElement;
  send.disabled = !server.takesRequests || !hasDraft;
  send.hidden = Boolean(running);
  stop.hidden = !running;
  if ([send, stop].includes(focused) && focused.hidden) field.focus();
  drawAttachments();
  drawContext();
}

function drawContext() {
  const chat = currentChat();
  const timings = chat.path.map((index) => chat.turns[index].answer.timings).findLast(Boolean);
  const used = timings && timings.prompt + timings.generated;
  const { max_context: most } = server.capacity;
  say(context, used ? `Context: ${number(used)}${most ? ` of ${number(most)}` : ""} tokens` : "");
  context.classList.toggle("full", used > NEARLY_FULL * most);
}

function draftChanged() {
  const chat = currentChat();
  if (!chat.turns.length) chat.updated = Date.now();
  save(chat);
  drawComposer();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const chat = currentChat();
  if (chat.running || send.disabled) return;
  chat.addDraft();
  reply(chat);
});
field.addEventListener("input", () => {
  currentChat().draft.text = field.value;
  fitHeight(field);
  draftChanged();
});
sendOnEnter(field);
onAttachmentsChange(draftChanged);
on("turns", drawComposer);

// Send and Stop take each other's place, so the second click of a double click would undo the first.
send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
stop.addEventListener("click", (event) => event.detail > 1 || currentChat().running?.controller.abort());
document.addEventListener("keydown", ({ key, isComposing, target }) => {
  const closesSomething = isComposing || document.querySelector("dialog[open], nav.open") || target.closest(".editor");
  if (key === "Escape" && !closesSomething) currentChat().running?.controller.abort();
}, { capture: true });

currentChat().draft.text = field.value; // It may have been typed before the scripts arrived.
