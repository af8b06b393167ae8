// Showing rows: a picture, a text or values, alone or in aligned columns with the rows that resemble it.

const COLUMN_BUDGET = 120; // characters of a table's width, before "Show in full"
const CELL_LIMIT = 28;

/** Column name -> value, without the empty ones. */
function valuesOf(example) {
  const { columns, values = [] } = detailsOf(example);
  const pairs = values.map((value, place) => [report.columnLists[columns][place], value]);
  return new Map(pairs.filter(([, value]) => value !== ""));
}

function withMarkedWords(text, words = []) {
  if (!words.length) return text;
  const parts = text.split(/([\p{L}\p{N}_]+)/u);
  return parts.map((part) => (words.includes(part.toLowerCase()) ? element("mark", part) : part));
}

function labelTag(label, given, suggested) {
  const role = label === given ? ".given" : label === suggested ? ".suggested" : "";
  return element(`b${role}`, { dir: "auto" }, labelKind.shown(label));
}

function placeInFile(example) {
  const line = lineNumbers && `${report.lineWord} ${lineNumbers[example]}`;
  return [line, detailsOf(example)?.split].filter(Boolean);
}

/** `against` holds the columns and words to mark. */
function exampleView(example, against) {
  const details = detailsOf(example);
  if (!details) {
    return element("div.example.quiet", "This report does not include the row's content. --max-suspects adds more.");
  }
  const field = ([name, value]) => {
    const tag = against.columns?.includes(name) ? "mark" : "span";
    return [element(tag, element("i", name), " ", withMarkedWords(value, against.words)), " "];
  };
  const fields = [...valuesOf(example)].map(field);
  return element(
    "div.example",
    details.picture && element("img", { src: details.picture, alt: `The picture of row ${rowNumbers[example]}` }),
    details.text && element("p.text", { dir: "auto" }, withMarkedWords(details.text, against.words)),
    fields.length && element("p.fields", fields, details.hidden && element("i", `and ${details.hidden} more`)),
  );
}

function reasonsView({ columns = [], words = [] }) {
  const reasons = [...columns, ...words.map((word) => `“${word}”`)];
  const marks = reasons.map((reason) => [" ", element("mark", { dir: "auto" }, reason)]);
  return marks.length && element("p.reasons", "Speaks most against the label:", marks);
}

/** The columns to show at first: the marked ones, and others from the left while there is room. */
function leadingColumns(names, rows, marked, budget) {
  const width = (name) => 3 + Math.max(name.length, ...rows.map((values) => values.get(name)?.length ?? 0));
  const leading = new Set(marked);
  for (const name of new Set([...marked, ...names])) {
    budget -= Math.min(CELL_LIMIT, width(name));
    if (budget >= 0 || !leading.size) leading.add(name);
  }
  return leading;
}

/** `example` above `others`, one column per value. Its own text is left to `exampleView`. */
function alignedTable(example, others, against, caption) {
  const examples = [example, ...others];
  const rows = examples.map(valuesOf);
  const order = examples.flatMap((one) => report.columnLists[detailsOf(one).columns] ?? []);
  const names = [...new Set(order)].filter((name) => rows.some((values) => values.has(name)));
  const marked = names.filter((name) => against.columns?.includes(name));
  const hasText = others.some((other) => detailsOf(other).text);
  const leading = leadingColumns(names, rows, marked, COLUMN_BUDGET / (hasText ? 2 : 1));
  const cell = (tag, name, content) => {
    const className = [marked.includes(name) && "marked", !leading.has(name) && "extra"].filter(Boolean).join(" ");
    return element(tag, { className }, element("div", { dir: "auto" }, content));
  };
  const line = (one, place) =>
    element(
      place ? "tr" : "tr.own",
      element("td.row-number", { title: placeInFile(one).join(", ") }, String(rowNumbers[one])),
      element("td.label", element("div", labelTag(labelOf(one), labelOf(example), suggestionFor(example)))),
      detailsOf(one).split && element("td", detailsOf(one).split),
      names.map((name) => cell("td", name, withMarkedWords(rows[place].get(name) ?? "", place ? [] : against.words))),
      hasText && element("td.text", element("div", { dir: "auto" }, place ? detailsOf(one).text : "")),
    );
  const heads = ["row", "label", detailsOf(example).split && "split"].filter(Boolean);
  const header = [heads.map((name) => element("th", name)), names.map((name) => cell("th", name, name))];
  const lines = examples.map(line);
  const table = element("table", names.length ? [element("tr", header), lines] : lines.slice(1));

  const extra = names.length - leading.size;
  const more = extra ? `Show in full, with ${counted(extra, "more column")}` : "Show in full";
  const isCut = extra || hasText || rows.some((values) => [...values.values()].some((v) => v.length > CELL_LIMIT));
  const toggle = button(more, () => {
    const expanded = table.classList.toggle("expanded");
    toggle.textContent = expanded ? "Show less" : more;
    toggle.ariaExpanded = expanded;
  });
  Object.assign(toggle, { className: "link expand", ariaExpanded: false });
  const { hidden } = detailsOf(example);
  const heading = element("small", caption, hidden && `, without ${counted(hidden, "column")}`, " ", isCut && toggle);
  return element("div.neighbours", heading, element("div.wide", table));
}

function pictureStrip(example, others, caption) {
  const entry = (other) =>
    element(
      "li",
      { title: [`Row ${rowNumbers[other]}`, ...placeInFile(other), detailsOf(other).text].filter(Boolean).join(", ") },
      element("img", { src: detailsOf(other).picture ?? "data:,", alt: `Row ${rowNumbers[other]}` }),
      labelTag(labelOf(other), labelOf(example), suggestionFor(example)),
      detailsOf(other).split && element("div.quiet", detailsOf(other).split),
    );
  return element("div.neighbours", element("small", caption), element("ul", others.map(entry)));
}

function comparisonView(example, others, against, caption) {
  if (!others.length) return null;
  return detailsOf(example).picture
    ? pictureStrip(example, others, caption)
    : alignedTable(example, others, against, caption);
}

/** How well the label fitted at each checkpoint, beside what is typical. Below the dashed line it did not. */
function trajectoryView(example) {
  const { margins, typical } = detailsOf(example);
  const figure = byId("trajectory").content.firstElementChild.cloneNode(true);
  const curves = { own: margins, typical: report.typicalMargins[typical] };
  const all = Object.values(curves).flat();
  const [top, bottom] = [Math.max(0.1, ...all), Math.min(-0.1, ...all)];
  const height = (margin) => (100 * (top - margin)) / (top - bottom);
  for (const [name, curve] of Object.entries(curves)) {
    const points = curve.length > 1 ? curve : [...curve, ...curve];
    const pairs = points.map((margin, place) => `${(100 * place) / (points.length - 1)},${height(margin)}`);
    figure.querySelector(`.${name}`).setAttribute("points", pairs.join(" "));
  }
  for (const end of ["y1", "y2"]) figure.querySelector("line").setAttribute(end, height(0));
  return figure;
}
