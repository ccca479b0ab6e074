// Describes content as plain trees, and makes the DOM match them. A string is always text: nothing here parses HTML.

export function node(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

export function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) element.setAttribute(name, value);
  for (const child of tree.children) element.append(build(child));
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
    else if (sameElement(old, tree)) patch(nodes[index], old.children, tree.children);
    else nodes[index].replaceWith(build(tree));
  });
  for (const extra of nodes.slice(after.length)) extra.remove();
}

function extendsText(old, tree) {
  return typeof old === "string" && typeof tree === "string" && tree.startsWith(old);
}

function sameElement(old, tree) {
  return tree.tag && old.tag === tree.tag && JSON.stringify(old.attributes) === JSON.stringify(tree.attributes);
}
