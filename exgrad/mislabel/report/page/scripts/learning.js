// The order of the suspects, as the decisions so far teach it. The model is that of `mislabel/reranking.py`:
// a row's `model` is [its log-odds before any verdict, the numbers of its features, their values].

const weights = new Map(); // by feature; each fit starts from the last

function featuresTimes(vector, [, features, values]) {
  return features.reduce((sum, feature, place) => sum + values[place] * (vector.get(feature) ?? 0), 0);
}

const oddsOfWrong = (model) => model[0] + featuresTimes(weights, model);
const chance = (odds) => 1 / (1 + Math.exp(-odds));
const inner = (one, other) => [...one].reduce((sum, [key, value]) => sum + value * (other.get(key) ?? 0), 0);

/** Logistic regression under a standard normal prior, by conjugate gradients. */
function fitWeights(models, wrong) {
  const odds = models.map(oddsOfWrong);
  let [direction, last] = [new Map(), null];
  for (let round = 0; round < 200; round++) {
    const slope = new Map(weights);
    models.forEach(([, features, values], row) => {
      const miss = chance(odds[row]) - wrong[row];
      features.forEach((feature, place) => slope.set(feature, (slope.get(feature) ?? 0) + miss * values[place]));
    });
    if (inner(slope, slope) < 1e-7) return;
    const carry = last ? Math.max(0, (inner(slope, slope) - inner(slope, last)) / inner(last, last)) : 0;
    direction = new Map(
      [...slope].map(([feature, value]) => [feature, carry * (direction.get(feature) ?? 0) - value]),
    );
    last = slope;

    // A row's loss bends by a quarter at most, so none of these steps overshoots.
    const rates = models.map((model) => featuresTimes(direction, model));
    const [along, length] = [inner(weights, direction), inner(direction, direction)];
    const bend = rates.reduce((sum, rate) => sum + rate ** 2 / 4, length);
    let step = 0;
    for (let again = 0; again < 5; again++) {
      const pull = (sum, rate, row) => sum + rate * (chance(odds[row] + step * rate) - wrong[row]);
      step -= rates.reduce(pull, along + step * length) / bend;
    }
    rates.forEach((rate, row) => (odds[row] += step * rate));
    for (const [feature, value] of direction) weights.set(feature, (weights.get(feature) ?? 0) + step * value);
  }
}

/** The suspects and the reserve: the decided ones, and then the others, the most likely wrong first. */
function suspectsInOrder() {
  const pool = [...report.suspects, ...report.reserve];
  const verdicts = [...decisions.byExample].filter(([example]) => detailsOf(example)?.model);
  if (!verdicts.length) return pool;
  fitWeights(
    verdicts.map(([example]) => detailsOf(example).model),
    verdicts.map(([, { decision }]) => Number(decision !== "keep")),
  );
  const open = pool
    .filter((example) => !decisions.get(example))
    .map((example) => [example, oddsOfWrong(detailsOf(example).model)]);
  open.sort(([, one], [, other]) => other - one);
  return [...pool.filter((example) => decisions.get(example)), ...open.map(([example]) => example)];
}
