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

function pictureView(example) {
  const [src, alt] = [detailsOf(example).picture ?? "data:,", `The picture of row ${rowNumbers[example]}`];
  const enlarge = () => {
    byId("enlarged").replaceChildren(element("img", { src, alt }));
    byId("enlarged").showModal();
  };
  return element("img", { src, alt, onclick: enlarge });
}

/** Position -> word, if there is a word for each tag, or for each position up to the last tag. */
function wordsByPosition({ words, tags }) {
  const tagged = [...tags.keys()].filter((position) => tags[position] >= 0);
  if (words.length === tagged.length) return new Map(tagged.map((position, place) => [position, words[place]]));
  return new Map(words.length > (tagged.at(-1) ?? 0) && words.length <= tags.length + 1 ? words.entries() : []);
}

/** Each token above its tag. Without words, a token is its position. */
function tokensView(details, suspect) {
  const words = wordsByPosition(details);
  const token = (tag, position) =>
    tag >= 0 &&
    element(
      position === suspect?.position ? "mark" : "span",
      element("b", words.get(position) ?? `#${position}`),
      element("small", report.classes[tag]),
    );
  return element("p.tokens", { dir: "auto" }, details.tags.map(token));
}

function tokenVerdictView(example) {
  const { tags, token } = detailsOf(example);
  const given = report.classes[tags[token.position]] ?? "";
  const expected = token.expected !== given && [", and the model expects ", element("b.suggested", token.expected)];
  return element("p", "The marked token is tagged ", element("b.given", given), expected);
}

/** `against` holds the columns and words to mark, and `token` the position. */
function exampleView(example, against, token) {
  const details = detailsOf(example);
  if (!details) {
    return element("div.example.quiet", "This report does not include the row's content.");
  }
  const field = ([name, value]) => {
    const tag = against.columns?.includes(name) ? "mark" : "span";
    return [element(tag, element("i", name), " ", withMarkedWords(value, against.words)), " "];
  };
  const fields = [...valuesOf(example)].map(field);
  return element(
    "div.example",
    details.picture && pictureView(example),
    details.text &&
      !(details.tags && wordsByPosition(details).size) &&
      element("p.text", { dir: "auto" }, withMarkedWords(details.text, against.words)),
    details.tags && tokensView(details, token),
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
