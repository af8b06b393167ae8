// The share of wrong labels, measured on the audit's sample. The formula is that of `mislabel/spot_check.py`.

const Z_95 = 1.959964;

/** A Wilson interval at the stratified sample's effective size. Unchecked strata may be all right or all wrong. */
function stratifiedRate(sizes, checked, wrong) {
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
  const seen = [...sizes.keys()].filter((stratum) => checked[stratum] > 0);
  const covered = sum(seen.map((stratum) => sizes[stratum]));
  let [value, smoothed, variance] = [0, 0, 0];
  for (const stratum of seen) {
    const [weight, count] = [sizes[stratum] / covered, checked[stratum]];
    const share = (wrong[stratum] + 0.5) / (count + 1);
    value += (weight * wrong[stratum]) / count;
    smoothed += weight * share;
    variance += (weight ** 2 * (1 - count / sizes[stratum]) * share * (1 - share)) / count;
  }
  const spread = (Z_95 ** 2 * variance) / (smoothed * (1 - smoothed));
  const centre = (value + spread / 2) / (1 + spread);
  const half = Math.sqrt(Math.max(0, spread * value * (1 - value)) + spread ** 2 / 4) / (1 + spread);
  const cover = covered / sum(sizes);
  return { value, low: Math.max(0, cover * (centre - half)), high: cover * (centre + half) + 1 - cover };
}

/**
 * Only rows that were decided in the audit count, and only those before its first open one. The sample's order is
 * random, so they are a fair sample too; rows that were decided as suspects, or because they were easy, are not.
 */
function auditResult() {
  const { examples, strata, sizes } = report.audit;
  const [checked, wrong] = [sizes.map(() => 0), sizes.map(() => 0)];
  let done = 0;
  for (; done < examples.length && decisions.get(examples[done])?.audited; done++) {
    checked[strata[done]]++;
    if (decisions.get(examples[done]).decision !== "keep") wrong[strata[done]]++;
  }
  return { done, next: examples[done], ...(done ? stratifiedRate(sizes, checked, wrong) : {}) };
}

function showAuditResult() {
  const { done, next, value, low, high } = auditResult();
  const progress = `${withCommas(done)} of ${withCommas(report.audit.examples.length)} checked`;
  const rate = done
    ? `${percent(value)} wrong (95% interval ${percent(low)} to ${percent(high)})`
    : "No result yet";
  byId("audit-rate").textContent = rate;
  byId("audit-progress").textContent =
    next === undefined ? progress : `${progress}; row ${rowNumbers[next]} is next`;
  byId("measured-rate").textContent = done ? percent(value) : "?";
  byId("measured-interval").textContent = done ? `(${percent(low)} to ${percent(high)})` : "";
}
