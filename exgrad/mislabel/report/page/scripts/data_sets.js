// Which of the decisions in this browser belong to this data. Some browsers share their storage among all files.
//
// exgrad/2/data/KEY                          {source, size, sample, earlier}, from the first decision on
// exgrad/2/LEDGER/KEY/FINGERPRINT/COPY/LABEL {decision, newLabel, audited, copies, source}; a null decision is cleared
// exgrad/1/LEDGER/FINGERPRINT/COPY/LABEL     the same from reports that had no KEY, and told data sets apart by `source`
//
// A page writes under its own KEY only. What it takes over from other stores lies beneath that, and is only read.

const SAMPLE_SIZE = 40;
const rowsAreDistinct = report.repeatedShare < 0.1; // otherwise other data has these rows too, by chance

/** Store -> its entries in one ledger. Each has its `example`, which is null if this data lacks that row. */
function readStores(ledger) {
  const entries = [
    ...storage.entries(`exgrad/1/${ledger}/`).map(([key, made]) => [`named ${made.source}`, key.split("/"), made]),
    ...storage
      .entries(`exgrad/2/${ledger}/`)
      .map(([key, made]) => [key.split("/")[0], key.split("/").slice(1), made]),
  ].map(([store, [fingerprint, copy, ...label], made]) => ({
    ...made,
    store,
    fingerprint,
    copy: Number(copy),
    label: label.join("/"),
  }));
  const stores = new Map();
  findExamples(entries).forEach((example, place) => {
    const { store } = entries[place];
    if (!stores.has(store)) stores.set(store, []);
    stores.get(store).push({ ...entries[place], example });
  });
  return stores;
}

/** A file of the same name, about the same size and nearly the same rows is this one, before an edit. */
function isEarlierVersion({ source, size, sample }) {
  if (source !== report.source || !rowsAreDistinct || Math.abs(Math.log2(size / exampleCount)) > 1) return false;
  const found = findExamples(sample.map(([fingerprint, label]) => ({ fingerprint, label, copy: 1, copies: 1 })));
  return found.filter((example) => example !== null).length >= 0.8 * sample.length;
}

function describeData() {
  const count = Math.min(SAMPLE_SIZE, exampleCount);
  const examples = Array.from({ length: count }, (_, place) => Math.floor((place * exampleCount) / count));
  const versions = storage.entries("exgrad/2/data/").filter(([, other]) => isEarlierVersion(other));
  return {
    source: report.source,
    size: exampleCount,
    sample: examples.map((example) => [fingerprintOf(example), labelOf(example)]),
    earlier: versions.sort(([, one], [, other]) => one.earlier.length - other.earlier.length).map(([key]) => key),
  };
}

const dataSet = new Map(storage.entries("exgrad/2/data/")).get(report.reviewKey) ?? describeData();

/** The stores that make up this review, the latest last. */
const ownStores = (() => {
  const named = `named ${report.source}`;
  const fits = ({ example, copies }) => example !== null && identityOf(example).copies === copies;
  const isOurs = rowsAreDistinct || (readStores("decided").get(named) ?? []).every(fits);
  return [...(isOurs ? [named] : []), ...dataSet.earlier, report.reviewKey];
})();

function store(ledger, example, decision) {
  const { fingerprint, copy, copies, label } = identityOf(example);
  const value = { decision: null, ...decision, copies, source: report.source };
  storage.set(`exgrad/2/${ledger}/${report.reviewKey}/${fingerprint}/${copy}/${label}`, value);
}
