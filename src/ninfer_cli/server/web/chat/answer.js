// One answer on the page: its folded reasoning, its text, and a line of timings and buttons.

import { duration, number, percent, sentence, tokens } from "../format.js";
import { MarkdownView } from "../markdown/blocks.js";
import { build, button, node, say, setText } from "../tree.js";

const COPIED_MS = 1500;
const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped", null: "Unfinished" };

export class AnswerView {
  #answer = null;
  #running = null;

  // `tools` go into the footer, after the button that copies.
  constructor(tools) {
    const parts = [
      node("details", [node("summary"), node("div", [], { class: "markdown" })]),
      node("div", [], { class: "markdown text" }),
      node("p", [], { class: "error", role: "alert" }),
      node("footer", [node("span", [], { class: "figures" }), button("Copy", { name: "copy" }), ...tools]),
    ];
    this.element = build(node("article", parts, { class: "answer", "aria-label": "Answer" }));
    [this.fold, this.body, this.error, this.footer] = this.element.children;
    this.reasoningView = new MarkdownView(this.fold.lastChild);
    this.textView = new MarkdownView(this.body);
    this.fold.addEventListener("toggle", () => this.draw(this.#answer, this.#running));
    this.element.addEventListener("click", ({ target }) => {
      const code = target.closest(".code")?.querySelector("code");
      if (target.name === "copy") copy(target, code?.textContent ?? this.#answer.text);
    });
  }

  // `running` is the chat's, if this answer is on its way.
  draw(answer, running) {
    [this.#answer, this.#running] = [answer, running];
    const thinking = Boolean(running) && !answer.text;
    this.element.setAttribute("aria-busy", Boolean(running));
    this.fold.hidden = !answer.reasoning.trim();
    this.fold.classList.toggle("thinking", thinking);
    setText(this.fold.firstChild, thinking ? "Thinking" : `Thought for ${duration(answer.timings?.thoughtMs ?? 0)}`);
    if (this.fold.open) this.reasoningView.show(answer.reasoning);
    this.textView.show(answer.text);
    say(this.error, sentence(answer.error));
    const [figures, copier] = this.footer.children;
    const state = running ? !answer.timings && waitingFor(running) : ENDINGS[answer.ending];
    setText(figures, [state, ...figuresOf(answer.timings)].filter(Boolean).join(" · "));
    figures.title = answer.model;
    copier.hidden = Boolean(running) || !answer.text;
  }
}

function waitingFor({ progress }) {
  const { processed, total } = progress ?? {};
  return total ? `Reading the prompt: ${percent(processed / total)}` : "Waiting for the model";
}

function figuresOf(timings) {
  if (!timings) return [];
  const { generated, rate, firstTokenMs, prompt, cached } = timings;
  return [
    tokens(generated),
    rate && `${number(rate, 1)} tok/s`,
    `first token in ${duration(firstTokenMs)}`,
    `prompt of ${number(prompt)}${cached ? `, ${number(cached)} cached` : ""}`,
  ];
}

async function copy(button, text) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copied = copyBySelecting(text);
    button.focus();
  }
  button.textContent = copied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

// Browsers withhold the clipboard's API from plain HTTP on another machine, which is a usual way to reach this page.
function copyBySelecting(text) {
  const field = build(node("textarea", [text], { class: "unseen" }));
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  return copied;
}
