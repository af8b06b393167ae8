// A row beside those that resemble it: in aligned columns, or as a strip of pictures.

const COLUMN_BUDGET = 120; // characters of a table's width, before "Show in full"
const CELL_LIMIT = 28;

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

/** The columns in which any of the examples has a value: {name, isMarked, isLeading}. */
function columnsOf(examples, against, budget) {
  const rows = examples.map(valuesOf);
  const inOrder = new Set(examples.flatMap((example) => report.columnLists[detailsOf(example).columns] ?? []));
  const names = [...inOrder].filter((name) => rows.some((values) => values.has(name)));
  const marked = names.filter((name) => against.columns?.includes(name));
  const leading = leadingColumns(names, rows, marked, budget);
  return names.map((name) => ({ name, isMarked: marked.includes(name), isLeading: leading.has(name) }));
}

function tableCell(tag, { isMarked, isLeading }, text, words) {
  const content = withMarkedWords(text, words);
  const selector = `${tag}${isMarked ? ".marked" : ""}${isLeading ? "" : ".extra"}`;
  return element(selector, text.length > CELL_LIMIT ? element("div.cut", { dir: "auto" }, content) : content);
}

/** `example` above `others`, one column per value. Its own text is left to `exampleView`. */
function alignedTable(example, others, against) {
  const hasText = others.some((other) => detailsOf(other).text);
  const columns = columnsOf([example, ...others], against, COLUMN_BUDGET / (hasText ? 2 : 1));
  const header = element(
    "tr",
    ["row", "label", detailsOf(example).split && "split"].map((name) => name && element("th", name)),
    columns.map((column) => tableCell("th", column, column.name)),
  );
  const line = (one) => {
    const [isOwn, values, label] = [one === example, valuesOf(one), labelOf(one)];
    const tag = labelTag(label, labelOf(example), suggestionFor(example));
    return element(
      isOwn ? "tr.own" : "tr",
      element("td.row-number", { title: placeInFile(one).join(", ") }, String(rowNumbers[one])),
      element("td", label.length > CELL_LIMIT ? element("div.cut", tag) : tag),
      detailsOf(one).split && element("td", detailsOf(one).split),
      columns.map((column) => tableCell("td", column, values.get(column.name) ?? "", isOwn ? against.words : [])),
      hasText && element("td.text", !isOwn && element("div.cut", { dir: "auto" }, detailsOf(one).text)),
    );
  };
  return element("table", columns.length && [header, line(example)], others.map(line));
}

/** It stays open until it is clicked again: closing when the focus left would move the next card's buttons. */
function expandButton(table) {
  const extra = table.querySelectorAll("th.extra").length;
  if (!extra && !table.querySelector(".cut")) return null;
  const more = extra ? `Show in full, with ${counted(extra, "more column")}` : "Show in full";
  const toggle = ({ target }) => {
    const isExpanded = table.classList.toggle("expanded");
    target.textContent = isExpanded ? "Show less" : more;
    target.ariaExpanded = isExpanded;
  };
  return button(more, toggle, { className: "link expand", ariaExpanded: false });
}

function pictureStrip(example, others) {
  const entry = (other) =>
    element(
      "li",
      {
        title: [`Row ${rowNumbers[other]}`, ...placeInFile(other), detailsOf(other).text]
          .filter(Boolean)
          .join(", "),
      },
      pictureView(other),
      labelTag(labelOf(other), labelOf(example), suggestionFor(example)),
      detailsOf(other).split && element("div.quiet", detailsOf(other).split),
    );
  return element("ul", others.map(entry));
}

function comparisonView(example, others, against, caption) {
  if (!others.length) return null;
  const { picture, hidden } = detailsOf(example);
  if (picture) return element("div.neighbours", element("small", caption), pictureStrip(example, others));
  const table = alignedTable(example, others, against);
  const heading = element(
    "small",
    caption,
    hidden && `, without ${counted(hidden, "column")}`,
    expandButton(table),
  );
  return element("div.neighbours", heading, element("div.wide", table));
}
