// decisions.csv: downloading it, and loading one. `mislabel/corrections/decisions.py` reads the same format.

const FILE_COLUMNS = ["row", "label", "decision", "new_label"];

class UnfitFile extends Error {}

function downloadDecisions() {
  reloadDecisions(); // another tab may have added some
  if (byId("download").disabled) return;
  // A fingerprint alone does not tell a row where many are alike, or where Python may have had only some columns.
  const namesData = report.repeatedShare > 0.01 || report.fingerprintColumn !== "fingerprint";
  const lines = [...decisions.byExample]
    .sort(([one], [other]) => one - other)
    .map(([example, { decision, newLabel, audited }], place) => {
      const { fingerprint, label, copy, copies } = identityOf(example);
      return {
        row: rowNumbers[example],
        label,
        decision,
        new_label: newLabel,
        [report.fingerprintColumn]: fingerprint + (copies > 1 ? `-${copy}-of-${copies}` : ""),
        data: namesData ? report.dataKey : "",
        audited: audited ? "yes" : "",
        input_columns: !place && report.inputColumns ? JSON.stringify(report.inputColumns) : "",
      };
    });
  const optional = ["data", "audited", "input_columns"].filter((name) => lines.some((line) => line[name]));
  const header = [...FILE_COLUMNS, report.fingerprintColumn, ...optional];
  const file = new Blob([formatCsv([header, ...lines.map((line) => header.map((name) => line[name]))])], {
    type: "text/csv",
  });
  element("a", { href: URL.createObjectURL(file), download: "decisions.csv" }).click();
  markAllDownloaded();
}

/** The lines of a file as objects, by the names in its header. Spreadsheets may have changed the delimiter. */
function readRecords(text) {
  for (const delimiter of ",;\t") {
    const rows = parseCsv(text, delimiter);
    const names = (row) => row.map((name) => name.toLowerCase().replace(/\s+/g, "_"));
    const start = rows.findIndex((row) => FILE_COLUMNS.every((name) => names(row).includes(name)));
    if (start < 0) continue;
    const header = names(rows[start]);
    return rows.slice(start + 1).map((row) => Object.fromEntries(header.map((name, at) => [name, row[at] ?? ""])));
  }
  throw new UnfitFile(`It does not have the columns ${FILE_COLUMNS.join(", ")}.`);
}

/** The example that each record is about: by fingerprint (null if the data lacks it), or else by row number. */
function examplesOf(records) {
  const identities = records.map((record) => {
    const [fingerprint, copy = 1, , copies = 1] = (record[report.fingerprintColumn] ?? "").toLowerCase().split("-");
    return { fingerprint, label: labelKind.normal(record.label), copy: Number(copy), copies: Number(copies) };
  });
  return findExamples(identities).map((found, place) => {
    if (identities[place].fingerprint) return found;
    const { row, label } = records[place];
    const example = /^\d+(\.0)?$/.test(row) ? exampleAtRow(Number(row)) : null;
    if (example !== null && isSameLabel(identities[place].label, labelOf(example))) return example;
    throw new UnfitFile(
      `It says that row ${row} is labelled “${label}”, which is not so in this data. It was made for other ` +
        "data, or a spreadsheet rewrote its labels, or it was not saved as UTF-8.",
    );
  });
}

function decisionIn(record, example) {
  const decision = record.decision.toLowerCase();
  const newLabel = labelKind.normal(record.new_label);
  if (decision === "keep") return keeping(example);
  if (decision === "drop") return DROP;
  if (decision !== "relabel") {
    throw new UnfitFile(`Row ${record.row} has the decision “${record.decision}”, not keep, relabel or drop.`);
  }
  if (labelKind.isValid(newLabel)) return labelling(example, newLabel);
  throw new UnfitFile(`It relabels row ${record.row} as “${record.new_label}”, which this data cannot take.`);
}

/** Whether a record may fit a row by chance: it is from other data, and its fingerprint says little here. */
function isDoubtful(record, example) {
  if (!record[report.fingerprintColumn]) return Boolean(record.fingerprint || record.input_fingerprint);
  const isInPlace = record.data ? record.data === report.dataKey : Number(record.row) === rowNumbers[example];
  return !isInPlace && !rowsAreDistinct;
}

/** Example -> decision, and how many of the file's decisions are about rows that this data lacks. */
function readDecisions(text) {
  const records = readRecords(text).filter((record) => record.decision);
  const examples = examplesOf(records);
  const loaded = new Map();
  examples.forEach((example, place) => {
    if (example === null) return;
    const decision = {
      ...decisionIn(records[place], example),
      audited: records[place].audited?.toLowerCase() === "yes",
    };
    if (loaded.has(example) && !areEqual(loaded.get(example), decision)) {
      throw new UnfitFile(`It has two different decisions for row ${records[place].row}.`);
    }
    loaded.set(example, decision);
  });
  const doubtful = examples.some((example, place) => example !== null && isDoubtful(records[place], example));
  return { loaded, doubtful, missing: examples.filter((example) => example === null).length };
}

/** Add the decisions on undecided rows. Those that would replace one wait for a click. */
function mergeDecisions(loaded, origin, remark = "") {
  const differs = ([example, decision]) => decisions.get(example) && !areEqual(decisions.get(example), decision);
  const conflicts = [...loaded].filter(differs);
  decide([...loaded].filter((change) => !differs(change)));
  const message = `Loaded ${counted(loaded.size - conflicts.length, "decision")} from ${origin}. ${remark}`;
  const replace = () => {
    decide(conflicts);
    notify("loaded", `Loaded ${counted(loaded.size, "decision")} from ${origin}. ${remark}`);
  };
  notify(
    "loaded",
    message,
    conflicts.length &&
      ` For ${counted(conflicts.length, "row")} you have decided otherwise here, and that stands. `,
    conflicts.length && button("Replace mine", replace, { id: "replace" }),
  );
}

function loadDecisions(name, text) {
  try {
    const { loaded, doubtful, missing } = readDecisions(text);
    const leftOut = `Left out: ${counted(missing, "decision")} on rows that this data lacks, or labels otherwise.`;
    const load = () => {
      mergeDecisions(loaded, name, missing ? leftOut : "");
      // After a merge no one file holds the whole review, so it needs a download.
      const isWhole = [...decisions.byExample].every(([example, made]) => areEqual(made, loaded.get(example)));
      if (isWhole && !missing && !doubtful) markAllDownloaded();
    };
    const doubt = `${name} is from a report on other data, and its ${counted(loaded.size, "decision")} may fit these rows only by chance. `;
    if (doubtful) notify("loaded", doubt, button("Load them anyway", load, { className: "import" }));
    else load();
  } catch (error) {
    if (!(error instanceof UnfitFile)) throw error;
    notify("loaded", `Nothing was loaded from ${name}. ${error.message}`);
  }
  byId("loaded").scrollIntoView({ block: "nearest" });
}

function loadChosenFile(input) {
  const [file] = input.files;
  if (!file) return;
  const reader = new FileReader(); // unlike file.text(), it follows a byte-order mark
  reader.onload = () => loadDecisions(file.name, reader.result);
  reader.onerror = () => notify("loaded", `${file.name} could not be read.`);
  reader.onloadend = () => (input.value = ""); // so that the same file can be chosen again
  reader.readAsText(file);
}
