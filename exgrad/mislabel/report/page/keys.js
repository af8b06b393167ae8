// One key a row.

/** [digit, class] for a few classes. The key 1 must never mean the class "0", nor be half of the class "12". */
function digitsForClasses(names) {
  if (report.labelKind !== "class") return [];
  if (names.every((name) => /^\d$/.test(name))) return names.map((name) => [name, name]);
  const canBeNumbered = names.length <= 9 && names.every((name) => Number.isNaN(Number(name)));
  return canBeNumbered ? names.map((name, place) => [String(place + 1), name]) : [];
}

const classKeys = new Map(digitsForClasses(report.classes));

/** Decide the current card and go on. A key that is held down would decide rows that nobody has read. */
function deciding(action) {
  return (event) => {
    if (event.repeat || !list.confirmInSight()) return;
    if (action(list.card()) !== false) list.goTo(list.current + 1);
  };
}

const moving = (step) => () => list.confirmInSight() && list.goTo(list.current + step);

const KEYS = new Map([
  ["k", deciding((card) => card.keep())],
  ["a", deciding((card) => card.suggestion !== null && card.editor !== undefined && card.relabel(card.suggestion))],
  ["d", deciding((card) => card.drop())],
  ["r", () => list.confirmInSight() && focusEditor()],
  ["u", (event) => event.repeat || list.undo()],
  ["n", moving(1)],
  ["arrowdown", moving(1)],
  ["p", moving(-1)],
  ["arrowup", moving(-1)],
  ["e", () => list.confirmInSight() && list.card().node.querySelector(".expand")?.click()],
  ["/", () => byId("search").focus()],
  ["?", () => byId("help").showModal()],
  ...[...classKeys].map(([key, name]) => [key, deciding((card) => card.relabel(name))]),
]);

function focusEditor() {
  const control = list.card().node.querySelector(".decide :is(select, input)");
  control?.focus();
  control?.select?.();
}

/** In a field, keys are text. Enter there confirms, and Escape leaves. */
function onKeyInField(event) {
  const card = event.target.closest(".suspect") && list.card();
  if (event.key === "Escape" || (event.key === "Enter" && event.target === byId("search"))) list.goTo(list.current);
  else if (event.key !== "Enter" || !card || event.repeat) return;
  else if (card.editor.get() === null) event.target.reportValidity();
  else {
    card.relabel(card.editor.get());
    list.goTo(list.current + 1);
  }
  event.preventDefault();
}

function onKey(event) {
  if (event.defaultPrevented || event.isComposing || byId("help").open) return;
  const isBox = event.target.matches("[type=checkbox]");
  if (event.target.matches("select, input") && (!isBox || event.key === "Enter")) return onKeyInField(event);
  const key = event.key.toLowerCase();
  const isUndo = key === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey;
  const action = isUndo ? KEYS.get("u") : !(event.ctrlKey || event.metaKey || event.altKey) && KEYS.get(key);
  if (!action) return;
  event.preventDefault();
  action(event);
}

function listClassKeys() {
  const lines = [...classKeys].map(([key, name]) => element("span", element("kbd", key), " ", name, " "));
  byId("class-keys").replaceChildren(...lines);
  byId("class-keys").closest("tr").hidden = !lines.length;
}
