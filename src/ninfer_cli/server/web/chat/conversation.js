// The turns of the open chat, which carry a reader at their end along as they grow.

import { pause } from "../pause.js";
import { byId } from "../tree.js";
import { currentChat, on } from "./library.js";
import { TurnView } from "./turn.js";

const FOLLOW_PIXELS = 48;

const [turns, scroller, announcer] = byId("turns", "scroller", "announcer");

let views = [];
let awaited = null; // The view whose answer is on its way.
let due = false; // Whether a frame has been asked for.
let rest = null;
let following = true;
let lastTop = 0;

function draw() {
  const chat = currentChat();
  const { path } = chat;
  const kept = views.filter((view, place) => view.index === path[place]);
  for (const view of views.slice(kept.length)) view.element.remove();
  views = path.map((index, place) => kept[place] ?? new TurnView(chat, index, () => refocus(place)));
  turns.append(...views.slice(kept.length).map((view) => view.element));
  for (const view of views) view.draw();
  if (chat.running && !awaited) follow();
  announcer.textContent = awaited && !chat.running ? awaited.answerView.body.textContent : "";
  awaited = chat.running && views.at(-1);
}

// After a frame, the page rests for as long as that took, so a long answer leaves time for typing and scrolling.
async function drawSoon() {
  if (due) return;
  due = true;
  await rest;
  await new Promise(requestAnimationFrame);
  const began = performance.now();
  views.at(-1)?.drawAnswer();
  due = false;
  rest = pause(0).then(() => pause(performance.now() - began)); // The first ends once the frame is painted.
}

// The button that was pressed has gone with its turn.
function refocus(place) {
  const arrow = views[place].element.querySelector(".versions button:enabled");
  (arrow ?? scroller).focus({ preventScroll: !arrow });
}

function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

on("open", () => {
  [views, awaited, following] = [[], null, true];
  turns.replaceChildren();
});
on("turns", draw);
on("answer", drawSoon);
scroller.addEventListener("scroll", () => {
  const left = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  following = scroller.scrollTop < lastTop ? left < 2 : following || left < FOLLOW_PIXELS;
  lastTop = scroller.scrollTop;
});
// What a click unfolds should stay where it is.
turns.addEventListener("click", () => (following &&= Boolean(awaited)), { capture: true });
const sizes = new ResizeObserver(() => following && follow());
for (const element of [turns, scroller]) sizes.observe(element);
