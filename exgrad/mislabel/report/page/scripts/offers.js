// Decisions that this browser holds on other data, and that fit rows of this one. They are offered, never assumed.

const ANSWERED = `exgrad/2/answered/${report.reviewKey}/`;

/** Reports of exgrad 0.1 kept {row: {label, chosen}} in class numbers, under a hash of the file's name and labels. */
function offerByRowNumber([key, stored]) {
  const fitted = new Map();
  for (const [row, made] of Object.entries(stored)) {
    const example = exampleAtRow(Number(row));
    const [label, chosen] = [report.classes[made?.label], report.classes[made?.chosen]];
    if (example === null || labelOf(example) !== label || chosen === undefined) return [];
    fitted.set(example, labelling(example, chosen));
  }
  const file =
    key === report.earlierKey
      ? "a file with this name and these labels"
      : "a file whose labels agree in those rows";
  return { key, fitted, origin: `a report of an earlier exgrad, on ${file}. They go by row number` };
}

function offerByContent([key, entries]) {
  const fitting = entries.filter((made) => made.example !== null && made.decision && isPossible(made));
  const fitted = new Map(fitting.map(({ example, decision, newLabel }) => [example, { decision, newLabel }]));
  const { source } = entries[0];
  const data = source === null ? "other data" : source === report.source ? `another ${source}` : source;
  return {
    key,
    fitted,
    origin: `a review of ${data}. This data has equal rows${rowsAreDistinct ? "" : ", perhaps by chance"}`,
  };
}

const storesAtStart = [...readStores("decided")];
const offers = [
  ...storesAtStart.filter(([key]) => !ownStores.includes(key)).map(offerByContent),
  ...storage
    .entries("")
    .filter(([key]) => report.labelKind === "class" && /^[0-9a-f]{64}$/.test(key))
    .flatMap(offerByRowNumber),
];
const strays = storesAtStart
  .flatMap(([, entries]) => entries)
  .filter(({ example, decision, source }) => example === null && decision && source && source === report.source);

/** An offer that was answered comes back only `again`, and only while it has something to add. */
function showOffers(again) {
  const answered = new Map(storage.entries(ANSWERED));
  offers.forEach(({ key, fitted, origin }, place) => {
    const name = `offer-${place}`;
    const answer = (accepted) => () => {
      storage.set(ANSWERED + key, true);
      notify(name);
      if (accepted) mergeDecisions(fitted, "the other review");
    };
    const adds = [...fitted.keys()].some((example) => !decisions.get(example));
    if (!adds || (answered.has(key) && !again)) return notify(name);
    notify(
      name,
      `This browser holds ${counted(fitted.size, "decision")} from ${origin}, so import them only if they were made for these rows. `,
      button("Import", answer(true), { className: "import" }),
      " ",
      button("Not for this data", answer(false)),
    );
  });
  const explanation =
    `This browser also holds ${counted(strays.length, "decision")} on rows of a file named ${report.source} ` +
    "that are not in this data: it is another file, or those rows have changed or gone. They are not used here.";
  notify("strays", ...(strays.length && (again || !decisions.byExample.size) ? [explanation] : []));
}
