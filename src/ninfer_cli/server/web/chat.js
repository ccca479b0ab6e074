// The conversation and the box to write in.

import { Answer } from "./answer.js";
import { streamChat } from "./api.js";
import * as attachments from "./attachments.js";
import { settings } from "./settings.js";
import { build, node } from "./tree.js";

const FOLLOW_PIXELS = 48; // A reader this near the end is carried along as the answer grows.
const ADVICE = {
  context_length_exceeded: "This chat no longer fits the model's context. Shorten the message, or start a new chat.",
  invalid_api_key: "The server refused the API key. Enter it under Settings.",
};

const [turns, scroller, form, field, send, stop, announcer] = [
  "turns", "scroller", "composer", "message", "send", "stop", "announcer",
].map((id) => document.getElementById(id));

let history = [];
let running = null; // The AbortController of the answer that is on its way.
let unanswered = null; // A turn that got nothing. It is not in the history, and the next one takes its place.
let serverReady = false;

export function setServerReady(ready) {
  serverReady = ready;
  updateControls();
}

async function ask(text) {
  const files = attachments.takeAttachments();
  const question = { role: "user" };
  const answer = new Answer();
  const turn = build(node("section", [node("div", [], { class: "sent" }), node("p", [text], { class: "question" })]));
  turn.firstChild.append(...files.map((item) => attachments.preview(item, true)));
  turn.append(answer.element);
  unanswered?.remove();
  turns.append(turn);
  const { signal } = (running = new AbortController());
  announcer.textContent = "";
  setDraft("");
  scroller.scrollTop = scroller.scrollHeight;

  let failure = null;
  try {
    question.content = await attachments.contentOf(files, text, history);
    await receive(answer, [...history, question], signal);
  } catch (error) {
    if (!signal.aborted) failure = ADVICE[error.details?.code] ?? error.message;
  }
  following(() => (failure ? answer.fail(failure) : answer.end(signal.aborted ? "stopped" : "stop")));
  running = null;
  if (turn.isConnected) record(turn, question, answer, { text, files });
  updateControls();
}

async function receive(answer, messages, signal) {
  const request = {
    messages: settings.system.trim() ? [{ role: "system", content: settings.system }, ...messages] : messages,
    ...(settings.temperature !== "" && { temperature: Number(settings.temperature) }),
    ...(settings.thinking && { enable_thinking: settings.thinking === "on" }),
  };
  let frame = null;
  for await (const chunk of streamChat(request, settings.key, signal)) {
    answer.take(chunk);
    frame ??= requestAnimationFrame(() => {
      frame = null;
      following(() => answer.draw());
    });
  }
}

function record(turn, question, answer, draft) {
  if (answer.text) {
    const reasoning = answer.reasoning && { reasoning_content: answer.reasoning };
    history.push(question, { role: "assistant", content: answer.text, ...reasoning });
    announcer.textContent = answer.body.textContent;
  } else {
    unanswered = turn;
    if (!field.value) setDraft(draft.text);
    turn.firstChild.replaceChildren();
    following(() => attachments.handBack(draft.files));
  }
}

function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setDraft(text) {
  field.value = text;
  fitField();
}

function fitField() {
  following(() => {
    field.style.height = "auto";
    field.style.height = `${field.scrollHeight}px`;
  });
  updateControls();
}

function updateControls() {
  const focused = document.activeElement;
  send.disabled = !serverReady || !(field.value.trim() || attachments.hasAttachments());
  send.hidden = Boolean(running);
  stop.hidden = !running;
  if ([send, stop].includes(focused) && focused.hidden) field.focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && !send.disabled) ask(field.value);
});
attachments.onAttachmentsChange(updateControls);
field.addEventListener("input", fitField);
field.addEventListener("keydown", (event) => {
  const onScreenKeyboard = matchMedia("(hover: none)").matches; // It has no Shift+Enter.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || onScreenKeyboard) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) running?.abort();
});
document.getElementById("new-chat").addEventListener("click", () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  attachments.forgetSent();
  announcer.textContent = "";
  field.focus();
});
