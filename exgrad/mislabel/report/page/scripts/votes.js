// Who voted what on an item with several annotators.

const SHOWN_VOTERS = 12;

function votesView(example) {
  const votes = detailsOf(example)?.votes;
  const voter = (place) => {
    const { annotator, accuracy } = report.annotators[place];
    return element("bdi", { title: `About ${percent(accuracy)} right` }, annotator);
  };
  const line = ([label, voters]) =>
    element(
      "li",
      element("b", { dir: "auto" }, report.classes[label]),
      ` (${voters.length}): `,
      voters.slice(0, SHOWN_VOTERS).map((place, at) => [at ? ", " : null, voter(place)]),
      voters.length > SHOWN_VOTERS && ` and ${withCommas(voters.length - SHOWN_VOTERS)} more`,
    );
  return votes && element("ul.votes", { ariaLabel: "Votes" }, votes.map(line));
}
