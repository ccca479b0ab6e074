// One answer on the page: its folded reasoning, its text, and a line of timings.

import { duration, number, percent, sentence, tokens } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { build, node } from "./tree.js";

const COPIED_MS = 1500;
const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };

export class Answer {
  text = "";
  reasoning = "";
  #sent = performance.now();
  #firstToken = null;
  #lastThought = null;
  #progress = null;
  #timings = null;
  #ending = null;

  constructor() {
    const parts = [
      node("details", [node("summary"), node("div", [], { class: "markdown" })], { hidden: "" }),
      node("div", [], { class: "markdown text" }),
      node("p", [], { class: "error", role: "alert", hidden: "" }),
      node("footer", [node("span"), node("button", ["Copy"], { type: "button", hidden: "" })]),
    ];
    this.element = build(node("article", parts, { class: "answer", "aria-label": "Answer", "aria-busy": "true" }));
    [this.fold, this.body, this.error, this.footer] = this.element.children;
    this.reasoningView = new MarkdownView(this.fold.lastChild);
    this.textView = new MarkdownView(this.body);
    this.fold.addEventListener("toggle", () => this.draw());
    this.element.addEventListener("click", ({ target }) => {
      const code = target.closest(".code")?.querySelector("code");
      if (target.matches("button")) copy(target, code?.textContent ?? this.text);
    });
    this.draw();
  }

  take(chunk) {
    const { delta = {}, finish_reason: finish } = chunk.choices?.[0] ?? {};
    this.#progress = chunk.prompt_progress ?? this.#progress;
    this.#ending = finish ?? this.#ending;
    if (chunk.timings?.predicted_n) {
      this.#timings = chunk.timings;
      this.#firstToken ??= performance.now();
    }
    if (delta.reasoning_content) this.#lastThought = performance.now();
    this.reasoning += delta.reasoning_content ?? "";
    this.text += delta.content ?? "";
  }

  end(ending) {
    this.#ending ??= ending;
    this.element.setAttribute("aria-busy", "false");
    this.draw();
  }

  fail(message) {
    this.error.hidden = false;
    this.error.textContent = sentence(message);
    this.end("failed");
  }

  draw() {
    const thinking = !this.text && !this.#ending;
    const thought = `Thought for ${duration(Math.max(0, this.#lastThought - this.#firstToken))}`;
    this.fold.hidden = !this.reasoning.trim();
    this.fold.classList.toggle("thinking", thinking);
    setText(this.fold.firstChild, thinking ? "Thinking" : thought);
    if (this.fold.open) this.reasoningView.show(this.reasoning);
    this.textView.show(this.text);
    setText(this.footer.firstChild, this.#status().filter(Boolean).join(" · "));
    this.footer.lastChild.hidden = !(this.#ending && this.text);
  }

  #status() {
    if (!this.#timings) {
      if (this.#ending) return [ENDINGS[this.#ending]];
      const { processed, total } = this.#progress ?? {};
      return [total ? `Reading the prompt: ${percent(processed / total)}` : "Waiting for the model"];
    }
    const { predicted_n: count, predicted_per_second: rate, prompt_n: fresh, cache_n: cached } = this.#timings;
    return [
      ENDINGS[this.#ending],
      tokens(count),
      rate && `${number(rate, 1)} tok/s`,
      `first token in ${duration(this.#firstToken - this.#sent)}`,
      `prompt of ${number(fresh + cached)}${cached ? `, ${number(cached)} cached` : ""}`,
    ];
  }
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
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
