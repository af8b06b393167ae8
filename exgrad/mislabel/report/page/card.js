// A card: one row, or duplicates that are decided together, with the buttons that decide it.

class Card {
  /** The first of `examples` leads. A `blind` card shows nothing of what the model thinks. */
  constructor(examples, { blind, onSeparate }) {
    [this.examples, this.lead, this.isGroup] = [examples, examples[0], examples.length > 1];
    this.suggestion = blind ? null : suggestionFor(this.lead);
    const details = detailsOf(this.lead);
    const against = (this.suggestion !== null && details.against) || {};
    const judged = !blind && details?.score !== undefined;

    const others = this.isGroup
      ? examples.slice(1, report.shownDuplicates).filter(detailsOf)
      : judged
        ? details.neighbours
        : [];
    const unseen = this.isGroup ? examples.length - 1 - others.length : 0;
    const caption = this.isGroup
      ? `Its duplicates${unseen ? ` (${unseen} more are not shown)` : ""}`
      : "Similar rows";
    const comparison = comparisonView(this.lead, others, against, caption);
    this.node = element(
      "article.panel.suspect",
      { tabIndex: -1, ariaLabel: `Row ${rowNumbers[this.lead]}` },
      this.verdictView(judged, onSeparate),
      exampleView(this.lead, against),
      this.controlsView(),
      element("div.evidence", reasonsView(against), comparison),
      judged && trajectoryView(this.lead),
    );
    this.node.dataset.row = rowNumbers[this.lead];
    this.node.classList.toggle("group", this.isGroup);
    this.node.classList.toggle("pictures", Boolean(details?.picture));
    this.node.classList.toggle("tabular", Boolean(comparison) && !details.picture);
    this.node.classList.toggle("textless", !details?.text);
    this.refresh();
  }

  verdictView(judged, onSeparate) {
    const details = detailsOf(this.lead);
    const score = judged && `score ${details.score.toFixed(2)}${details.flagged ? "" : ", not flagged"}`;
    const tally = new Map();
    for (const label of this.examples.map(labelOf)) tally.set(label, (tally.get(label) ?? 0) + 1);
    const labels = [...tally].map(([label, count], place) => [
      place ? ", " : "",
      labelTag(label, labelOf(this.lead), this.suggestion),
      this.isGroup && element("small", ` (${counted(count, "row")})`),
    ]);
    const suggested = this.suggestion !== null && labelTag(this.suggestion, null, this.suggestion);
    const twins = !this.isGroup && judged && details.duplicates;
    return element(
      "div.verdict",
      element(
        "h3",
        `Row ${rowNumbers[this.lead]}${this.isGroup ? ` and ${counted(this.examples.length - 1, "duplicate")}` : ""} `,
        element("small", [...placeInFile(this.lead), score].filter(Boolean).join(" · ")),
      ),
      judged && details.remark && element("p", details.remark),
      (report.labelKind !== "fixed" || labelOf(this.lead)) && element("p", "Labelled ", labels),
      suggested && element("p", "Suggested ", suggested),
      judged && !suggested && makeEditor && element("p.quiet", "No other label is suggested"),
      twins && element("p.quiet", `It has ${counted(twins, "duplicate")}`),
      this.isGroup && button("Decide them one by one", onSeparate, { className: "link separate" }),
    );
  }

  controlsView() {
    const all = this.isGroup ? " all" : "";
    this.editor = makeEditor?.(this.isGroup ? null : labelOf(this.lead), () => this.takeEdit());
    this.buttons = [
      button(`Keep${all}`, () => this.keep(), { value: "keep" }),
      this.editor && button(`Relabel${all}`, () => this.relabel(this.editor.get()), { value: "relabel" }),
      button(`Drop${all}`, () => this.drop(), { value: "drop" }),
    ].filter(Boolean);
    this.outcome = element("span", { dir: "auto" });
    this.clearButton = button("Clear", () => this.clear(), { className: "link clear" });
    return element(
      "div.decide",
      element("div.buttons", this.buttons),
      this.editor?.node,
      element("p.outcome", this.outcome, this.clearButton),
    );
  }

  decideAll(decisionFor, editor) {
    decide(
      this.examples.map((example) => [example, decisionFor(example)]),
      editor,
    );
  }

  keep() {
    this.decideAll(keeping);
  }

  drop() {
    this.decideAll(() => DROP);
  }

  clear() {
    this.node.focus({ preventScroll: true }); // the button is about to be hidden
    this.decideAll(() => null);
  }

  relabel(label) {
    this.decideAll((example) => labelling(example, label));
  }

  /** What the editor shows is what is saved, so an emptied field is no decision. */
  takeEdit() {
    const label = this.editor.get();
    this.decideAll((example) => (label === null ? null : labelling(example, label)), this.editor);
  }

  /** "keep", "relabel" or "drop" if that describes all the rows; else "mixed", or null if none is decided. */
  state() {
    const made = this.examples.map((example) => decisions.get(example));
    if (!made.some(Boolean)) return null;
    if (!made.every(Boolean)) return "mixed";
    if (made.every(({ decision }) => decision === made[0].decision) && made[0].decision !== "relabel") {
      return made[0].decision;
    }
    const agree = made.every(({ decision, newLabel }) => decision !== "drop" && newLabel === made[0].newLabel);
    return agree ? "relabel" : "mixed";
  }

  /** What the editor shows while no new label is chosen. Boxes cannot be blank, so they show the given label. */
  proposal(state) {
    if (report.labelKind !== "set") return this.suggestion;
    return (state === "keep" ? null : this.suggestion) ?? labelOf(this.lead);
  }

  /** Nothing here changes the card's size, so no button moves under the pointer. */
  refresh() {
    const state = this.state();
    const newLabel = state === "relabel" ? decisions.get(this.lead).newLabel : null;
    this.editor?.set(newLabel ?? this.proposal(state));
    for (const one of this.buttons) {
      one.ariaPressed = one.value === state;
      one.disabled = one.value === "relabel" && this.editor.get() === null;
    }
    this.outcome.textContent =
      {
        keep: "Kept",
        drop: "Dropped",
        relabel: `Relabelled as ${labelKind.shown(newLabel ?? "")}`,
        mixed: "Decided one by one, or only in part",
      }[state] ?? "";
    this.clearButton.hidden = !state;
    this.node.dataset.state = state ?? "";
  }
}
