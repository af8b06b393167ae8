// Decisions that the reports of exgrad 0.1 left in the browser: {row: {label, chosen}} in class numbers, under a
// hash of the file's name and labels. That does not identify the data, so they are offered and never assumed.

const ANSWERED = `exgrad/1/answered/${report.dataKey}/`;

/** Example -> decision, or null unless every row has the label that it had then. */
function fitEarlier(stored) {
  const fitted = new Map();
  for (const [row, made] of Object.entries(stored)) {
    const example = exampleAtRow(Number(row));
    const [label, chosen] = [report.classes[made?.label], report.classes[made?.chosen]];
    if (example === null || labelOf(example) !== label || chosen === undefined) return null;
    fitted.set(example, labelling(example, chosen));
  }
  return fitted;
}

const earlierReviews = storage
  .entries("")
  .filter(([key]) => report.labelKind === "class" && /^[0-9a-f]{64}$/.test(key))
  .map(([key, stored]) => ({ key, fitted: fitEarlier(stored) }))
  .filter(({ fitted }) => fitted?.size);

/** An offer that was answered comes back only `again`, and only while it has something to add. */
function offerEarlierDecisions(again) {
  const answered = new Map(storage.entries(ANSWERED));
  for (const { key, fitted } of earlierReviews) {
    const name = `earlier-${key}`;
    const answer = (accepted) => () => {
      storage.set(ANSWERED + key, true);
      notify(name);
      if (accepted) mergeDecisions(fitted, "the earlier report");
    };
    const adds = [...fitted.keys()].some((example) => !decisions.get(example));
    if (!adds || (answered.has(key) && !again)) {
      notify(name);
      continue;
    }
    const origin =
      key === report.earlierKey
        ? "on a file with this name and these labels"
        : "on another file, or on another version of this one, whose labels agree in those rows";
    notify(
      name,
      `This browser holds ${counted(fitted.size, "decision")} from a report of an earlier exgrad, ${origin}. ` +
        "They go by row number, so import them only if they were made for these rows. ",
      button("Import", answer(true), { className: "import" }),
      " ",
      button("Not for this data", answer(false)),
    );
  }
}
