// Which rows the list shows, and in what order.

const DEFAULT_FILTERS = { view: "suspects", filter: "", suggested: "", search: "", sort: "score", undecided: "" };
const CONTROLS = ["filter", "suggested", "search", "sort"];

// The filters live in the address, and the controls follow it, so both survive a reload and the Back button.
const filters = { ...DEFAULT_FILTERS };

function readFilters() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const [name, fallback] of Object.entries(DEFAULT_FILTERS)) filters[name] = address.get(name) ?? fallback;
  if (!Object.hasOwn(VIEWS, filters.view)) filters.view = DEFAULT_FILTERS.view;
  for (const name of CONTROLS) {
    if (byId(name).value !== filters[name]) byId(name).value = filters[name];
    if (byId(name).value !== filters[name]) byId(name).value = filters[name] = DEFAULT_FILTERS[name];
  }
  byId("undecided").checked = Boolean(filters.undecided);
}

function writeFilters(changes) {
  const wanted = Object.entries({ ...filters, ...changes }).filter(
    ([name, value]) => value !== DEFAULT_FILTERS[name],
  );
  history.replaceState(null, "", `#${new URLSearchParams(wanted)}`);
  readFilters();
}

const VIEWS = {
  suspects: suspectsInOrder,
  duplicates: () => report.groups.flatMap((group) => group.slice(0, report.shownDuplicates)),
  audit: () => report.audit.examples,
  decisions: () => {
    const score = (example) => detailsOf(example)?.score ?? -Number.MAX_VALUE;
    return [...decisions.byExample.keys()].sort((a, b) => score(b) - score(a) || a - b);
  },
};

const searchTexts = new Map();

/** A number also finds the row or the line of that number. */
function matchesSearch(example, terms) {
  if (!searchTexts.has(example)) {
    const { text, values = [], split } = detailsOf(example) ?? {};
    searchTexts.set(
      example,
      [labelOf(example), labelKind.shown(labelOf(example)), text, split, ...values].join("\n").toLowerCase(),
    );
  }
  const numbers = [rowNumbers[example], lineNumbers?.[example]].filter(Number.isInteger).map(String);
  return terms.every((term) => numbers.includes(term) || searchTexts.get(example).includes(term));
}

/** `wanted` is a class's number, or nothing. After a minus sign, it is a class that the label must lack. */
function matchesClass(label, wanted) {
  if (wanted === "" || label === null) return wanted === "";
  return labelKind.classesIn(label).includes(report.classes[Math.abs(wanted)]) !== wanted.startsWith("-");
}

const collator = new Intl.Collator(undefined, { numeric: true });

function compareLabels(one, other) {
  if (one === null || other === null) return (one === null) - (other === null);
  return report.labelKind === "number" ? one - other : collator.compare(one, other);
}

const ORDERS = {
  score: () => 0, // the views list them so
  row: (one, other) => one - other,
  label: (one, other) => compareLabels(labelOf(one), labelOf(other)),
  suggested: (one, other) => compareLabels(suggestionFor(one), suggestionFor(other)),
};

const isRanked = () => filters.view === "suspects" && filters.sort === "score";
const isOpen = (example) => !(filters.view === "audit" ? decisions.get(example)?.audited : decisions.get(example));

function selectExamples() {
  const examples = VIEWS[filters.view]();
  if (filters.view === "audit") return examples; // a filter or an order would bias the sample
  const terms = filters.search.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (example) =>
    matchesClass(labelOf(example), filters.filter) &&
    matchesClass(suggestionFor(example), filters.suggested) &&
    (!terms.length || matchesSearch(example, terms));
  const hidesDecided = filters.undecided && filters.view !== "decisions";
  return examples
    .filter((example) => matches(example) && (!hidesDecided || isOpen(example)))
    .slice(0, filters.view === "suspects" ? report.suspects.length : Infinity)
    .sort(ORDERS[filters.sort]);
}
