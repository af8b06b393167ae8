// The decisions: {decision: "keep" | "relabel" | "drop", newLabel}, with undo.

const DROP = { decision: "drop", newLabel: "" };

const labelling = (example, label) => ({
  decision: label === labelOf(example) ? "keep" : "relabel",
  newLabel: label,
});
const keeping = (example) => labelling(example, labelOf(example));
const areEqual = (one, other) => one?.decision === other?.decision && one?.newLabel === other?.newLabel;

/** A decision per example. Each has a key of its own in storage, so tabs cannot overwrite each other's work. */
class Ledger {
  constructor(prefix) {
    this.prefix = prefix;
    this.reload();
  }

  reload() {
    const entries = storage.entries(this.prefix);
    const examples = findExamples(
      entries.map(([key, { copies }]) => {
        const [fingerprint, copy, ...label] = key.split("/");
        return { fingerprint, copy: Number(copy), copies, label: label.join("/") };
      }),
    );
    this.byExample = new Map();
    this.strays = 0; // made on a file of this name, for rows that this one lacks
    entries.forEach(([, { decision, newLabel, source }], place) => {
      if (examples[place] !== null) this.byExample.set(examples[place], { decision, newLabel });
      else if (source && source === report.source) this.strays++;
    });
  }

  get(example) {
    return this.byExample.get(example) ?? null;
  }

  set(example, decision) {
    const { fingerprint, copy, copies, label } = identityOf(example);
    const value = decision && { ...decision, copies, source: report.source };
    storage.set(`${this.prefix}${fingerprint}/${copy}/${label}`, value);
    if (decision) this.byExample.set(example, decision);
    else this.byExample.delete(example);
  }
}

// The number in the keys is the version of their format.
const decisions = new Ledger("exgrad/1/decided/");
const downloaded = new Ledger("exgrad/1/downloaded/");
const undoSteps = [];

const announceChange = () => document.dispatchEvent(new Event("decisions"));

/** Make [example, decision or null] changes as one step. Successive changes with one `editor` are one step. */
function decide(changes, editor = null) {
  const real = changes.filter(([example, decision]) => !areEqual(decisions.get(example), decision));
  if (!real.length) return;
  indexContents(real.map(([example]) => fingerprintOf(example)));
  if (!editor || undoSteps.at(-1)?.editor !== editor) undoSteps.push({ editor, changes: new Map() });
  const step = undoSteps.at(-1).changes;
  for (const [example, after] of real) {
    step.set(example, { before: step.has(example) ? step.get(example).before : decisions.get(example), after });
    decisions.set(example, after);
  }
  announceChange();
}

/** Take back the last step, except where another tab has decided since. Returns its first example. */
function undo() {
  const changes = undoSteps.pop()?.changes ?? new Map();
  for (const [example, { before, after }] of changes) {
    if (areEqual(decisions.get(example), after)) decisions.set(example, before);
  }
  announceChange();
  return changes.keys().next().value;
}

/** The examples whose decision was made, changed or taken back since the last download. */
function notDownloaded() {
  const examples = new Set([...decisions.byExample.keys(), ...downloaded.byExample.keys()]);
  return [...examples].filter((example) => !areEqual(decisions.get(example), downloaded.get(example)));
}

function markAllDownloaded() {
  for (const example of notDownloaded()) downloaded.set(example, decisions.get(example));
  announceChange();
}

function reloadDecisions() {
  decisions.reload();
  downloaded.reload();
  announceChange();
}
