// The rows of the data. An `example` is a position among the labelled rows. Every example has a label and a
// fingerprint; only those that the page shows have details.

const exampleCount = report.labelCodes.length;
const labelOf = (example) => labelKind.normal(report.labelTexts[report.labelCodes[example]]);
const detailsOf = (example) => report.details[example];

/** The suggested label, or null if there is none other than the given one. */
function suggestionFor(example) {
  const text = detailsOf(example)?.suggested;
  if (text === undefined) return null;
  const label = labelKind.normal(report.labelKind === "number" ? likeTheLabels(text) : text);
  return label === labelOf(example) ? null : label;
}

/** Row and line numbers come as runs: [first example, its number], counting up from there. */
function expandRuns(runs) {
  const numbers = new Int32Array(exampleCount);
  runs.forEach(([first, number], run) => {
    const end = runs[run + 1]?.[0] ?? exampleCount;
    for (let example = first; example < end; example++) numbers[example] = number + example - first;
  });
  return numbers;
}

const rowNumbers = expandRuns(report.rows);
const lineNumbers = report.lines && expandRuns(report.lines);

function exampleAtRow(row) {
  const run = report.rows.findLast(([, number]) => number <= row);
  const example = run && run[0] + row - run[1];
  return rowNumbers[example] === row ? example : null;
}

function fingerprintOf(example) {
  const length = report.fingerprints.length / exampleCount;
  return report.fingerprints.slice(example * length, (example + 1) * length);
}

// Fingerprint -> {copies, byLabel}: how many rows have that content, and which of them have each label.
const contents = new Map();

/** Index the rows with these fingerprints. One pass serves them all, and spares a map of every row. */
function indexContents(fingerprints) {
  const wanted = new Set(fingerprints.filter((fingerprint) => !contents.has(fingerprint)));
  for (const fingerprint of wanted) contents.set(fingerprint, { copies: 0, byLabel: new Map() });
  for (let example = 0; wanted.size && example < exampleCount; example++) {
    if (!wanted.has(fingerprintOf(example))) continue;
    const content = contents.get(fingerprintOf(example));
    const label = labelOf(example);
    if (!content.byLabel.has(label)) content.byLabel.set(label, []);
    content.byLabel.get(label).push(example);
    content.copies++;
  }
}

/** What a decision belongs to. `copy` counts, from 1, the rows with the same content and label. */
function identityOf(example) {
  const [fingerprint, label] = [fingerprintOf(example), labelOf(example)];
  indexContents([fingerprint]);
  const { copies, byLabel } = contents.get(fingerprint);
  return { fingerprint, label, copy: byLabel.get(label).indexOf(example) + 1, copies };
}

/** The example of each identity, or null. Once a copy is gone, there is no telling which one was meant. */
function findExamples(identities) {
  indexContents(identities.map(({ fingerprint }) => fingerprint));
  return identities.map(({ fingerprint, label, copy, copies }) => {
    const content = contents.get(fingerprint);
    const given = content.byLabel.has(label)
      ? label
      : [...content.byLabel.keys()].find((one) => isSameLabel(label, one));
    return (content.copies >= copies ? content.byLabel.get(given)?.[copy - 1] : null) ?? null;
  });
}

indexContents(Object.keys(report.details).map((example) => fingerprintOf(Number(example))));
