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
    if (action(list.card()) !== false) list.advance();
  };
}

const moving = (step) => () => (!list.card() || list.confirmInSight()) && list.goTo(list.current + step);

const KEYS = new Map([
  ["k", deciding((card) => card.decide(keeping(card.example)))],
  ["a", deciding((card) => card.accept())],
  ["d", deciding((card) => card.decide(DROP))],
  ["r", () => list.confirmInSight() && focusAndSelect(list.card().node.querySelector(".decide input"))],
  ["u", (event) => event.repeat || list.undo()],
  ["n", moving(1)],
  ["arrowdown", moving(1)],
  ["p", moving(-1)],
  ["arrowup", moving(-1)],
  ["e", () => list.confirmInSight() && list.card().node.querySelector(".example img, .expand")?.click()],
  ["s", (event) => event.repeat || downloadDecisions()],
  ["escape", () => list.card()?.cancel()],
  ["/", () => byId("search").focus()],
  ["?", () => byId("help").showModal()],
  ...[...classKeys].map(([key, name]) => [key, deciding((card) => card.decide(labelling(card.example, name)))]),
]);

/** In a card's editor, Enter saves and goes on, and Escape cancels. In a filter, both lead back to the list. */
function onKeyInField(event) {
  if (!["Enter", "Escape"].includes(event.key)) return;
  event.preventDefault();
  const card = event.target.closest(".suspect") && list.card();
  if (!card) return list.goTo(list.current);
  const { top, bottom } = event.target.getBoundingClientRect();
  if (event.key === "Escape") card.cancel();
  else if (bottom < coveredHeight() || top > innerHeight) card.node.scrollIntoView();
  else if (!event.repeat && card.confirm()) list.advance();
}

function onKey(event) {
  const { target, ctrlKey, metaKey, altKey, shiftKey } = event;
  const key = event.key.toLowerCase();
  if (byId("enlarged").open && key === "e") return byId("enlarged").close();
  if (event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]")) return;
  const isText = target.matches("select, input:not([type=checkbox])") && target !== clickedMenu;
  if (isText || (target.matches(".suspect input") && ["enter", "escape"].includes(key))) return onKeyInField(event);
  const command = ctrlKey || metaKey ? !shiftKey && { z: "u", s: "s" }[key] : !altKey && key;
  if (!KEYS.has(command)) return;
  event.preventDefault();
  KEYS.get(command)(event);
}

function listClassKeys() {
  const lines = [...classKeys].map(([key, name]) => element("span", element("kbd", key), " ", name, " "));
  byId("class-keys").replaceChildren(...lines);
  byId("class-keys").closest("tr").hidden = !lines.length;
}
