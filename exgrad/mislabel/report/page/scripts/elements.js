// Building the page. Strings only ever become text nodes, so nothing from the data is read as markup.

const byId = (id) => document.getElementById(id);

/** `element("p.quiet", {title: "…"}, "text", child)`. Children may be nested in arrays, or false or null. */
function element(selector, ...parts) {
  const [tag, ...classNames] = selector.split(".");
  const node = document.createElement(tag);
  if (classNames.length) node.className = classNames.join(" ");
  for (const part of parts.flat(Infinity)) {
    if (typeof part === "string" || part instanceof Node) node.append(part);
    else if (part) Object.assign(node, part);
  }
  return node;
}

function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

const withCommas = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${withCommas(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** Show a message above the list, in place of any earlier one of that name. No content removes it. */
function notify(name, ...content) {
  const notice = byId(name) ?? byId("notices").appendChild(element("p.panel.notice", { id: name }));
  if (content.length) notice.replaceChildren(...content.filter(Boolean));
  else notice.remove();
}

/** Give `parent` these children. Those that are in place already are not touched, and so keep the focus. */
function arrange(parent, nodes) {
  for (const child of [...parent.children]) if (!nodes.includes(child)) child.remove();
  nodes.forEach(
    (node, place) => parent.children[place] === node || parent.insertBefore(node, parent.children[place] ?? null),
  );
}

function focusAndSelect(field) {
  field?.focus();
  field?.select();
}
