// What a label is in each task. Everywhere else on the page a label is a string, as in decisions.csv.

const report = JSON.parse(byId("data").textContent);
const classPlaces = new Map(report.classes.map((name, place) => [name, place]));

function splitSet(text) {
  try {
    if (text.startsWith("[")) return JSON.parse(text).map(String);
  } catch {
    // A name that merely begins with a bracket.
  }
  return text
    .split(/[;|,]/)
    .map((name) => name.trim())
    .filter(Boolean);
}

function joinSet(names) {
  const sorted = [...new Set(names)].sort();
  return sorted.some((name) => /[;|,]|^\[/.test(name)) ? JSON.stringify(sorted) : sorted.join(";");
}

/** `normal` gives one spelling to texts that mean the same, and `isValid` says whether the data can take one. */
const LABEL_KINDS = {
  class: {
    normal: (text) => text,
    isValid: (label) => classPlaces.has(label),
    classesIn: (label) => [label],
    shown: (label) => label,
  },
  number: {
    normal: (text) => (text === "" ? "" : String(Number(Number(text.replace(",", ".")).toPrecision(15)))),
    agree: (one, other) => one !== "" && Math.abs(one - other) <= 2e-7 * Math.abs(other),
    isValid: (label) => label !== "" && Number.isFinite(Number(label)),
    classesIn: () => [],
    shown: (label) => spelledNumber(label),
  },
  set: {
    normal: (text) => joinSet(splitSet(text)),
    isValid: (label) => splitSet(label).every((name) => classPlaces.has(name)),
    classesIn: splitSet,
    shown: (label) => splitSet(label).join(", ") || "(none)",
  },
  // Targets that the page cannot edit, such as a sequence of tokens: a row is kept or dropped.
  fixed: {
    normal: (text) => text,
    agree: (one, other) => one === other || one === "", // the first format did not hold such targets
    isValid: () => false,
    classesIn: (label) => [label],
    shown: (label) => label.replace(/…[a-z]+$/, "…"),
  },
};
const labelKind = LABEL_KINDS[report.labelKind];

/** Whether a label from a file is the given one. A spreadsheet may have cut a number's last digits. */
const isSameLabel = labelKind.agree ?? ((one, other) => one === other);
