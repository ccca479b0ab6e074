// Formulas and code. Each shows its source at once, and is drawn again when the server has typeset or highlighted it.

import { render } from "../api.js";
import { pause } from "../pause.js";
import { filled, node, patch } from "../tree.js";
import { buildFormula } from "./mathml.js";

const LIMITS = { items: 128, formula: 4000, code: 50_000, language: 40, characters: 100_000 };
const KINDS = ["keyword", "string", "comment", "constant", "name", "inserted", "deleted"];
const PAUSE_MS = 100;
const RETRY_MS = 2000;
const REMEMBERED = 2000;

const states = new WeakMap(); // Of each element: what it should show, and the last result for it.
const results = new Map(); // By the JSON of an item, the oldest first.
const waiting = new Map(); // For each element, its `item` and the function that will `take` the result.
let working = false;

export function formula({ source, latex, display }) {
  const fill = (element) => {
    if (states.get(element) === source) return;
    states.set(element, source);
    element.replaceChildren(source);
    waiting.delete(element);
    if (latex.length > LIMITS.formula) return;
    ask(element, { kind: "formula", text: latex, display }, (tree) => {
      if (states.get(element) === source) element.replaceChildren((tree && buildFormula(tree)) ?? source);
    });
  };
  return filled("span", fill, { class: display ? "formula display" : "formula", title: source });
}

// Code that grows keeps the colours of its beginning while the rest is on its way.
export function highlighted(text, language) {
  return filled("code", (element) => {
    if (!states.has(element)) states.set(element, { drawn: [], coloured: {} });
    const state = Object.assign(states.get(element), { text, language });
    drawCode(element, state);
    const start = text.length > LIMITS.code ? text.slice(0, text.lastIndexOf("\n", LIMITS.code - 1) + 1) : text;
    const item = { kind: "code", text: start, language };
    const asked = state.asked?.text === start && state.asked.language === language;
    if (asked || !start || !language || language.length > LIMITS.language) return;
    state.asked = item;
    ask(element, item, (runs) => {
      if (runs?.map(([, run]) => run).join("") !== start) return;
      const trees = runs.map(([kind, run]) => (KINDS.includes(kind) ? node("span", [run], { class: kind }) : run));
      state.coloured = { ...item, trees };
      drawCode(element, state);
    });
  });
}

function drawCode(element, state) {
  const { text, language, coloured } = state;
  const holds = coloured.language === language && text.startsWith(coloured.text);
  const trees = holds ? [...coloured.trees, text.slice(coloured.text.length)] : [text];
  patch(element, state.drawn, trees);
  state.drawn = trees;
}

// Only formulas are remembered: they repeat, and are small.
function ask(element, item, take) {
  if (item.kind === "formula" && results.has(JSON.stringify(item))) return take(results.get(JSON.stringify(item)));
  waiting.set(element, { item, take });
  if (!working) work();
}

// One request at a time, and then a pause at least as long, so that an answer keeps the server's worker half free.
async function work() {
  working = true;
  for (let rest = 0; waiting.size; ) {
    await pause(rest);
    const [began, batch] = [performance.now(), nextBatch()];
    try {
      const answers = batch.length ? await render(batch.map(([, { item }]) => item)) : [];
      batch.forEach(([element, job], index) => finish(element, job, answers[index]));
      rest = Math.max(PAUSE_MS, performance.now() - began);
    } catch (error) {
      if ([400, 404, 413].includes(error.status)) for (const [element, job] of batch) finish(element, job, null);
      rest = RETRY_MS;
    }
  }
  working = false;
}

// The last ones first, since a chat opens at its end.
function nextBatch() {
  const batch = [];
  let characters = 0;
  for (const [element, job] of [...waiting].reverse()) {
    if (!element.isConnected) waiting.delete(element);
    else if (batch.length < LIMITS.items && (characters += job.item.text.length) <= LIMITS.characters) {
      batch.push([element, job]);
    }
  }
  return batch;
}

function finish(element, job, result) {
  if (waiting.get(element) === job) waiting.delete(element);
  if (job.item.kind === "formula" && result) results.set(JSON.stringify(job.item), result);
  if (results.size > REMEMBERED) results.delete(results.keys().next().value);
  job.take(result);
}
