// The decisions: {decision: "keep" | "relabel" | "drop", newLabel, audited}, with undo.

const DROP = { decision: "drop", newLabel: "" };

const labelling = (example, label) => ({
  decision: label === labelOf(example) ? "keep" : "relabel",
  newLabel: label,
});
const keeping = (example) => labelling(example, labelOf(example));
const areEqual = (one, other) => one?.decision === other?.decision && one?.newLabel === other?.newLabel;
const isPossible = ({ decision, newLabel }) => decision !== "relabel" || labelKind.isValid(newLabel);

/** A decision per example. Each has a key of its own in storage, so tabs cannot overwrite each other's work. */
class Ledger {
  constructor(name) {
    this.name = name;
    this.reload();
  }

  reload() {
    const stores = readStores(this.name);
    this.byExample = new Map();
    for (const { example, decision, newLabel, audited } of ownStores.flatMap((key) => stores.get(key) ?? [])) {
      if (example === null || !decision) this.byExample.delete(example);
      else
        this.byExample.set(
          example,
          decision === "keep" ? { ...keeping(example), audited } : { decision, newLabel, audited },
        );
    }
  }

  get(example) {
    return this.byExample.get(example) ?? null;
  }

  set(example, decision) {
    store(this.name, example, decision);
    if (decision) this.byExample.set(example, decision);
    else this.byExample.delete(example);
  }
}

const decisions = new Ledger("decided");
const downloaded = new Ledger("downloaded");
const undoSteps = [];

const announceChange = () => document.dispatchEvent(new Event("decisions"));

/** Make [example, decision or null] changes as one step. A row that was audited stays so until it is cleared. */
function decide(changes) {
  const step = changes.flatMap(([example, decision]) => {
    const before = decisions.get(example);
    const after = decision && { ...decision, audited: Boolean(decision.audited || before?.audited) };
    return areEqual(before, after) && !before?.audited === !after?.audited ? [] : { example, before, after };
  });
  if (!step.length) return;
  indexContents(step.map(({ example }) => fingerprintOf(example)));
  storage.set(`exgrad/2/data/${report.reviewKey}`, dataSet);
  for (const { example, after } of step) decisions.set(example, after);
  undoSteps.push(step);
  announceChange();
}

/** Take back the last step, except where another tab has decided since. Returns its first example. */
function undo() {
  reloadDecisions();
  const step = undoSteps.pop() ?? [];
  for (const { example, before, after } of step) {
    if (areEqual(decisions.get(example), after)) decisions.set(example, before);
  }
  announceChange();
  return step[0]?.example;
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
