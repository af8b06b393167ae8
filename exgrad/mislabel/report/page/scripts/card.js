// A card: one row, with the buttons that decide it.

const groupOf = new Map(report.groups.flatMap((group) => group.map((example) => [example, group])));

function described({ decision, newLabel }) {
  return { keep: "Kept", drop: "Dropped" }[decision] ?? `Relabelled as ${labelKind.shown(newLabel)}`;
}

class Card {
  /** In the audit, a card shows nothing of what the model thinks. */
  constructor(example, isAudit) {
    const details = detailsOf(example);
    this.example = example;
    this.isAudit = isAudit;
    this.isJudged = !isAudit && details?.score !== undefined;
    this.suggestion = isAudit ? null : suggestionFor(example);
    this.duplicates = (this.isJudged && groupOf.get(example)?.filter((other) => other !== example)) || [];
    this.isDraft = false; // whether the editor holds something that is not saved

    const against = (this.suggestion !== null && details.against) || {};
    const comparison = this.isJudged && this.comparisonView(against);
    this.node = element(
      "article.panel.suspect",
      { tabIndex: -1, ariaLabel: `Row ${rowNumbers[example]}` },
      this.verdictView(),
      exampleView(example, against, this.isJudged && details.token),
      this.controlsView(),
      element("div.evidence", reasonsView(against), comparison),
      this.isJudged && trajectoryView(example),
    );
    this.node.dataset.row = rowNumbers[example];
    this.node.classList.toggle("pictures", Boolean(details?.picture));
    this.node.classList.toggle("tabular", Boolean(comparison) && !details.picture);
    this.node.classList.toggle("textless", !details?.text && !details?.tags);
    this.refresh();
  }

  comparisonView(against) {
    if (!this.duplicates.length)
      return comparisonView(this.example, detailsOf(this.example).neighbours, against, "Similar rows");
    const shown = this.duplicates.slice(0, report.shownDuplicates - 1).filter(detailsOf);
    const unseen = this.duplicates.length - shown.length;
    return comparisonView(
      this.example,
      shown,
      against,
      `Its duplicates${unseen ? ` (${unseen} more are not shown)` : ""}`,
    );
  }

  verdictView() {
    const label = labelOf(this.example);
    const { score, flagged, duplicates, token } = this.isJudged ? detailsOf(this.example) : {};
    const rating = this.isJudged && `score ${score.toFixed(2)}${flagged ? "" : ", not flagged"}`;
    const place = element("small", [...placeInFile(this.example), rating].filter(Boolean).join(" · "));
    const showsLabel = (report.labelKind !== "fixed" || label) && !detailsOf(this.example)?.tags;
    return element(
      "div.verdict",
      element("h3", `Row ${rowNumbers[this.example]} `, place),
      token && tokenVerdictView(this.example),
      showsLabel && element("p", report.annotators ? "Consensus " : "Labelled ", labelTag(label, label, null)),
      this.suggestion !== null && element("p", "Suggested ", labelTag(this.suggestion, null, this.suggestion)),
      this.isJudged && this.suggestion === null && makeEditor && element("p.quiet", "No other label is suggested"),
      !this.isAudit && votesView(this.example),
      duplicates && element("p.quiet", `It has ${counted(duplicates, "duplicate")}`),
    );
  }

  controlsView() {
    this.editor = makeEditor?.(this);
    this.buttons = [
      button("Keep", () => this.decide(keeping(this.example)), { value: "keep" }),
      this.editor && button("Relabel", () => this.confirm(), { value: "relabel" }),
      button("Drop", () => this.decide(DROP), { value: "drop" }),
    ].filter(Boolean);
    this.outcome = element("span", { dir: "auto" });
    this.clearButton = button("Clear", () => this.decide(null), { className: "link clear" });
    this.groupButton = button("", () => decide(this.groupDecisions()), { className: "link for-group" });
    return element(
      "div.decide",
      element("div.buttons", this.buttons),
      this.editor?.node,
      element("p.outcome", this.outcome, this.clearButton),
      this.duplicates.length && this.groupButton,
    );
  }

  decide(decision) {
    this.cancel();
    decide([[this.example, decision && { ...decision, audited: this.isAudit }]]);
  }

  /** Save what the editor shows. These two return false if there is nothing to save. */
  confirm() {
    const label = this.editor.get();
    if (label === null) this.edit();
    else this.decide(labelling(this.example, label));
    return label !== null;
  }

  /** Take the suggestion, or in the audit the decision that was made elsewhere. */
  accept() {
    const suggested = this.editor && this.suggestion !== null && labelling(this.example, this.suggestion);
    const decision = this.isAudit ? decisions.get(this.example) : suggested;
    if (decision) this.decide(decision);
    return Boolean(decision);
  }

  edit() {
    this.isDraft = true;
    this.refresh();
  }

  cancel() {
    this.isDraft = false;
    this.node.focus({ preventScroll: true }); // or the next key would be typed
    this.refresh();
  }

  /** This row's decision for each of its duplicates that has none. */
  groupDecisions() {
    const made = decisions.get(this.example);
    const open = made ? this.duplicates.filter((other) => !decisions.get(other)) : [];
    return open.map((other) => [other, made.decision === "drop" ? DROP : labelling(other, made.newLabel)]);
  }

  /** What the editor shows without a draft. Boxes cannot be blank, so they show the given label. */
  proposal(made) {
    if (made?.decision === "relabel") return made.newLabel;
    if (report.labelKind !== "set") return this.suggestion;
    return (made?.decision === "keep" ? null : this.suggestion) ?? labelOf(this.example);
  }

  outcomeText(made) {
    if (this.isDraft)
      return this.editor.get() === null ? this.editor.hint : `Enter saves ${labelKind.shown(this.editor.get())}`;
    if (!made) return "";
    return this.isAudit && !made.audited ? `Not audited. ${described(made)} before` : described(made);
  }

  /** Nothing here changes the card's size, so no button moves under the pointer. */
  refresh() {
    const made = decisions.get(this.example);
    const state = made && (made.audited || !this.isAudit) ? made.decision : "";
    if (!this.isDraft && !this.editor?.node.contains(document.activeElement)) this.editor?.set(this.proposal(made));
    for (const one of this.buttons) {
      one.ariaPressed = one.value === state;
      one.disabled = one.value === "relabel" && this.editor.get() === null;
    }
    this.outcome.textContent = this.outcomeText(made);
    this.clearButton.hidden = !made;
    this.node.dataset.state = state;
    this.node.classList.toggle("draft", this.isDraft);

    const others = this.groupDecisions();
    const changed = others.filter(([, { decision }]) => decision !== "keep").length;
    this.groupButton.disabled = !others.length;
    this.groupButton.textContent = others.length
      ? `Do the same with ${counted(others.length, "undecided duplicate")}, which ${state === "drop" ? "drops" : "relabels"} ${counted(changed, "row")}`
      : made
        ? "Its duplicates are decided"
        : "Decide this row, and its duplicates can follow";
  }
}
