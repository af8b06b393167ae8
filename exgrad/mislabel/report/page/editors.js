// The control that chooses a new label, for each kind of label. An editor has a `node`, `get()` (null while
// nothing is chosen) and `set(label)`, and calls `onEdit` when the reader changes it.

const SHORT_MENU = 50;

/** Long menus are filled when they are first used: fifty cards of a thousand classes would be slow. */
function classMenu(names, prompt) {
  const menu = element("select", { ariaLabel: prompt });
  let isFilled = names.length <= SHORT_MENU;
  const get = () => (menu.value === "" ? null : report.classes[menu.value]);
  const set = (chosen) => {
    if (menu.length && chosen === get() && menu.length > (isFilled ? names.length : 1)) return;
    const offered = names.filter((name) => isFilled || name === chosen);
    const blank = element("option", { value: "", disabled: true }, `${prompt}…`);
    menu.replaceChildren(blank, ...offered.map((name) => new Option(name, classPlaces.get(name))));
    menu.value = names.includes(chosen) ? classPlaces.get(chosen) : "";
  };
  const fill = () => {
    isFilled = true;
    set(get());
  };
  menu.addEventListener("focus", fill);
  menu.addEventListener("pointerdown", fill);
  afterMouseChoice(menu, () => menu.closest(".suspect").focus({ preventScroll: true }));
  return { node: menu, get, set };
}

function classEditor(given, onEdit) {
  const menu = classMenu(
    report.classes.filter((name) => name !== given),
    "New label",
  );
  menu.node.addEventListener("change", onEdit);
  return menu;
}

function numberEditor(given, onEdit) {
  const node = element("input", { inputMode: "decimal", placeholder: "New value", ariaLabel: "New value" });
  const get = () => {
    const label = labelKind.normal(node.value.trim());
    const isAmbiguous = /^\s*[+-]?[1-9]\d{0,2},\d{3}\s*$/.test(node.value); // 1,234
    return labelKind.isValid(label) && !isAmbiguous ? label : null;
  };
  node.addEventListener("input", () => {
    node.setCustomValidity(node.value && get() === null ? "Enter a number, such as 1234.5." : "");
    onEdit();
  });
  const set = (label) => {
    if (document.activeElement === node) return; // the reader is typing
    node.value = label ?? "";
    node.setCustomValidity("");
  };
  return { node, get, set };
}

/** A box for each of a few classes. Of many, only those in play have one, and a menu adds others. */
function setEditor(given, onEdit) {
  const boxes = new Map();
  const list = element("span.boxes");
  const boxFor = (name) => {
    if (!boxes.has(name)) {
      boxes.set(name, element("input", { type: "checkbox", onchange: onEdit }));
      list.append(element("label", boxes.get(name), element("span", { dir: "auto" }, name)));
    }
    return boxes.get(name);
  };
  const node = element("span.set", list);
  const hasFew = report.classes.length <= 12;
  (hasFew ? report.classes : splitSet(given ?? "")).forEach(boxFor);
  if (!hasFew) {
    const menu = classMenu(report.classes, "Add a label");
    menu.set(null);
    const add = () => {
      if (menu.get() === null) return;
      boxFor(menu.get()).checked = true;
      menu.set(null);
      onEdit();
    };
    // Arrow keys change a menu at every step, so there the choice is confirmed with Enter.
    afterMouseChoice(menu.node, add);
    menu.node.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && menu.get() !== null) {
        event.preventDefault();
        add();
      }
    });
    node.append(menu.node, button("Add", add));
  }
  const get = () => joinSet([...boxes.keys()].filter((name) => boxes.get(name).checked));
  const set = (label) => {
    const names = splitSet(label);
    names.forEach(boxFor);
    for (const [name, box] of boxes) box.checked = names.includes(name);
  };
  return { node, get, set };
}

const makeEditor = { class: classEditor, number: numberEditor, set: setEditor }[report.labelKind];
