// One turn on the page: its question, which can be edited, and its answer, with the buttons for other versions.

import { build, button, node, setText } from "../tree.js";
import { AnswerView } from "./answer.js";
import { fitHeight, sendOnEnter } from "./field.js";
import { changed } from "./library.js";
import { card, preview } from "./previews.js";
import { reply } from "./reply.js";

const VERSIONS = [
  button("‹", { name: "previous", "aria-label": "Previous version" }),
  node("span"),
  button("›", { name: "next", "aria-label": "Next version" }),
];
const TOOLS = [button("Regenerate", { name: "regenerate" }), node("span", VERSIONS, { class: "versions" })];
const ACTIONS = [button("Cancel", { name: "cancel" }), node("button", ["Send"], { class: "primary" })];
const EDITOR = [
  node("ul", [], { class: "tray" }),
  node("textarea", [], { rows: "1", "aria-label": "Question" }),
  node("div", ACTIONS, { class: "actions" }),
];

export class TurnView {
  // `afterAction` is called when a button has put other turns in this one's place.
  constructor(chat, index, afterAction) {
    Object.assign(this, { chat, index, afterAction });
    const { text, files } = this.turn;
    const row = node("div", [button("Edit", { name: "edit" }), node("p", [text], { class: "question" })]);
    this.asked = build(node("div", [node("div", [], { class: "sent" }), row], { class: "asked" }));
    this.asked.firstChild.append(...files.map((file) => preview(file, true)));
    this.answerView = new AnswerView(TOOLS);
    this.element = build(node("section"));
    this.element.append(this.asked, this.answerView.element);
    this.element.addEventListener("click", ({ target, detail }) => this.#act(target.name, detail));
  }

  get turn() {
    return this.chat.turns[this.index];
  }

  draw() {
    const { chat, index } = this;
    const versions = chat.versionsOf(index);
    const counter = this.element.querySelector(".versions");
    counter.hidden = versions.length < 2;
    setText(counter.children[1], `${versions.indexOf(index) + 1} / ${versions.length}`);
    const ends = { previous: versions[0], next: versions.at(-1) };
    for (const name of ["edit", "regenerate", "previous", "next"]) {
      this.#button(name).disabled = Boolean(chat.running) || ends[name] === index;
    }
    this.#button("regenerate").hidden = chat.running?.index === index;
    this.drawAnswer();
  }

  drawAnswer() {
    this.answerView.draw(this.turn.answer, this.chat.running?.index === this.index ? this.chat.running : null);
  }

  #button(name) {
    return this.element.querySelector(`button[name="${name}"]`);
  }

  #act(name, clicks) {
    const { chat, index } = this;
    if (name === "edit") this.#edit();
    else if (name === "regenerate" && clicks < 2) {
      chat.repeat(index);
      reply(chat);
      this.afterAction();
    } else if (name === "previous" || name === "next") {
      const versions = chat.versionsOf(index);
      chat.turnTo(versions[versions.indexOf(index) + (name === "next" ? 1 : -1)]);
      changed(chat);
      this.afterAction();
    }
  }

  #edit() {
    const form = build(node("form", EDITOR, { class: "editor" }));
    const [tray, field] = form.children;
    const files = new Set(this.turn.files);
    const close = () => {
      form.remove();
      this.asked.hidden = false;
      this.#button("edit").focus();
    };
    for (const file of files) {
      const item = tray.appendChild(card(file, () => files.delete(file) && item.remove()));
    }
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.chat.running || !(field.value.trim() || files.size)) return;
      this.chat.add(this.turn.parent, { text: field.value, files: [...files] });
      reply(this.chat);
      this.afterAction();
    });
    form.elements.cancel.addEventListener("click", close);
    form.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && close());
    field.addEventListener("input", () => fitHeight(field));
    sendOnEnter(field);
    field.value = this.turn.text;
    this.asked.hidden = true;
    this.asked.after(form);
    fitHeight(field);
    field.focus();
  }
}
