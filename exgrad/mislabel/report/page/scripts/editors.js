// The control that drafts a new label, for each kind of label. An editor has a `node`, `get()` (null unless it shows
// a label that the data can take) and `set(label)`. It calls `onEdit` at each change, and saves nothing itself.

const MENU_LENGTH = 100;
const FEW_CLASSES = 12;

/** The classes that contain `text`: the equal one, those that begin with it, and the others. */
function classesLike(text) {
  const sought = text.trim().normalize().toLowerCase();
  const rank = (name) => (name === text ? 0 : name.toLowerCase().startsWith(sought) ? 1 : 2);
  return report.classes
    .filter((name) => name.toLowerCase().includes(sought))
    .sort((one, other) => rank(one) - rank(other));
}

/** A field that filters a menu. The arrow keys write an entry into the field, and a click on one is `onPick`. */
function classPicker(prompt, onEdit, onPick) {
  const field = element("input", {
    placeholder: prompt,
    ariaLabel: prompt,
    role: "combobox",
    ariaExpanded: false,
    dir: "auto",
  });
  Object.assign(field, { autocomplete: "off", autocapitalize: "off", spellcheck: false });
  if (report.classes.length <= FEW_CLASSES) field.inputMode = "none"; // a phone's keyboard would hide the menu
  const menu = element("ul.menu", {
    role: "listbox",
    hidden: true,
    onmousedown: (event) => event.preventDefault(),
  });
  let [offered, chosen, isTyped] = [[], null, false];

  const set = (name) => {
    [field.value, chosen, isTyped] = [name ?? "", name, false];
  };
  const open = () => {
    const names = classesLike(isTyped ? field.value : "");
    offered = names.slice(0, MENU_LENGTH);
    const pick = (name) => () => {
      set(name);
      onPick();
    };
    const rest = names.length - offered.length;
    menu.replaceChildren(
      ...offered.map((name) => element("li", { role: "option", dir: "auto", onclick: pick(name) }, name)),
    );
    if (rest || !names.length)
      menu.append(element("li.quiet", rest ? `Type to find ${withCommas(rest)} more` : "No such class"));
    [menu.hidden, field.ariaExpanded] = [false, true];
  };
  field.onfocus = open;
  field.onblur = () => ([menu.hidden, field.ariaExpanded] = [true, false]);
  field.onmousedown = (event) => {
    if (isTyped) return;
    event.preventDefault();
    if (menu.hidden) focusAndSelect(field);
    else field.closest(".suspect").focus({ preventScroll: true });
  };
  field.oninput = () => {
    chosen = [field.value, field.value.trim().normalize()].find((text) => classPlaces.has(text)) ?? null;
    isTyped = true;
    open();
    onEdit();
  };
  field.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step || !offered.length) return;
    event.preventDefault();
    const place = Math.max(0, Math.min(offered.indexOf(chosen) + step, offered.length - 1));
    set(offered[place]);
    [...menu.children].forEach((entry, at) => (entry.ariaSelected = at === place));
    menu.children[place].scrollIntoView({ block: "nearest" });
    onEdit();
  };
  return {
    node: element("div.picker", field, menu),
    field,
    get: () => chosen,
    set,
    hint: "Type a class in full, or pick one.",
  };
}

function numberEditor(onEdit) {
  const node = element("input", {
    placeholder: "New value",
    ariaLabel: "New value",
    autocomplete: "off",
    oninput: onEdit,
  });
  const set = (label) => (node.value = label === null ? "" : spelledNumber(label));
  return {
    node,
    get: () => typedNumber(node.value),
    set,
    hint: `Type a number, such as ${spelledNumber("1234.5")}`,
  };
}

/** A box for each of a few classes. Of many, only those in play have one, and a picker adds others. */
function setEditor(onEdit, given) {
  const boxes = new Map();
  const list = element("span.boxes");
  const boxFor = (name) => {
    if (!boxes.has(name)) {
      boxes.set(name, element("input", { type: "checkbox", onchange: onEdit }));
      list.append(element("label", boxes.get(name), element("span", { dir: "auto" }, name)));
    }
    return boxes.get(name);
  };
  const add = () => {
    boxFor(picker.get()).checked = true;
    picker.set(null);
    onEdit();
  };
  const picker = classPicker("Add a label", onEdit, add);
  picker.field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || picker.get() === null) return;
    event.preventDefault();
    add();
  });
  const hasFew = report.classes.length <= FEW_CLASSES;
  (hasFew ? report.classes : splitSet(given)).forEach(boxFor);
  const get = () =>
    picker.field.value ? null : joinSet([...boxes.keys()].filter((name) => boxes.get(name).checked));
  const set = (label) => {
    const names = splitSet(label);
    names.forEach(boxFor);
    for (const [name, box] of boxes) box.checked = names.includes(name);
    picker.set(null);
  };
  return {
    node: element("div.set", list, !hasFew && picker.node),
    get,
    set,
    hint: "Add a class with Enter, or pick one.",
  };
}

const makeEditor = {
  class: (card) =>
    classPicker(
      "New label",
      () => card.edit(),
      () => card.confirm(),
    ),
  number: (card) => numberEditor(() => card.edit()),
  set: (card) => setEditor(() => card.edit(), labelOf(card.example)),
}[report.labelKind];
