// Showing one row: its picture, text or values, what speaks against its label, and how training went for it.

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
    return element(
      "div.example.quiet",
      "This report does not include the row's content. --max-suspects adds more.",
    );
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
