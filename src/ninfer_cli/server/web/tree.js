// Describes content as plain trees, and makes the DOM match them. A string is always text: nothing here parses HTML.

export function node(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

// An element whose content is left to `fill(element)`, which is called again whenever the element is patched.
export function filled(tag, fill, attributes = {}) {
  return { ...node(tag, [], attributes), fill };
}

export function button(label, attributes = {}) {
  return node("button", [label], { type: "button", ...attributes });
}

export function byId(...ids) {
  return ids.map((id) => document.getElementById(id));
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Shows an element only while it has something to say.
export function say(element, text) {
  setText(element, text);
  element.hidden = !text;
}

export function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  update(element, node(tree.tag), tree);
  return element;
}

// Keeps every node that it can, so that a selection, a scroll position or a click outlives the next token.
export function patch(parent, before, after) {
  const nodes = [...parent.childNodes];
  after.forEach((tree, index) => {
    const old = before[index];
    if (tree === old) return;
    if (old === undefined) parent.append(build(tree));
    else if (extendsText(old, tree)) nodes[index].appendData(tree.slice(old.length));
    else if (tree.tag && old.tag === tree.tag && !old.fill === !tree.fill) update(nodes[index], old, tree);
    else nodes[index].replaceWith(build(tree));
  });
  for (const extra of nodes.slice(after.length)) extra.remove();
}

function update(element, old, tree) {
  for (const name in old.attributes) if (!(name in tree.attributes)) element.removeAttribute(name);
  for (const [name, value] of Object.entries(tree.attributes)) {
    if (old.attributes[name] !== value) element.setAttribute(name, value);
  }
  if (tree.fill) tree.fill(element);
  else patch(element, old.children, tree.children);
}

function extendsText(old, tree) {
  return typeof old === "string" && typeof tree === "string" && tree.startsWith(old);
}
