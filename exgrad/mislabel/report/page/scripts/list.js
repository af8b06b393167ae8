// The list of cards, a page at a time, and which card is current. A card that has been in sight stays in its place
// until the reader changes a filter: one that moved or vanished would put an unread one under the pointer.

const PAGE_SIZE = 50;
const boundary = byId("boundary").content.firstElementChild;
const listEnd = byId("end");

const list = {
  examples: [],
  made: new Map(), // example -> its card, which may hold a draft
  cards: [], // of the page that is shown
  start: 0, // the place that this page begins with
  current: 0, // a place, or the list's length once it is done
  settled: 0, // how many places keep their rows

  /** Apply the filters, and begin at the first row that is still open. */
  rebuild() {
    this.mark(-1);
    this.examples = selectExamples();
    this.made.clear();
    this.settled = 0;
    this.current = filters.view === "decisions" ? 0 : this.nextOpen(-1);
    this.draw();
  },

  nextOpen(after) {
    const place = this.examples.findIndex((example, at) => at > after && isOpen(example));
    return place < 0 ? this.examples.length : place;
  },

  cardFor(example) {
    if (!this.made.has(example)) {
      const card = new Card(example, filters.view === "audit");
      card.node.addEventListener("focusin", () => this.mark(this.examples.indexOf(example)));
      this.made.set(example, card);
    }
    return this.made.get(example);
  },

  draw() {
    const last = Math.max(0, Math.min(this.current, this.examples.length - 1));
    this.start = last - (last % PAGE_SIZE);
    this.cards = this.examples.slice(this.start, this.start + PAGE_SIZE).map((example) => this.cardFor(example));
    for (const card of this.cards) card.refresh();
    const nodes = this.cards.map((card) => card.node);
    const unflagged = isRanked()
      ? this.examples.findIndex((example) => !detailsOf(example).flagged) - this.start
      : -1;
    if (unflagged >= 0 && unflagged < nodes.length) nodes.splice(unflagged, 0, boundary);
    arrange(byId("cards"), nodes);
    this.mark(this.current);

    const [end, total] = [this.start + this.cards.length, this.examples.length];
    byId("range").textContent = total
      ? `${withCommas(this.start + 1)} to ${withCommas(end)} of ${withCommas(total)}`
      : "";
    byId("previous-page").hidden = this.start === 0;
    byId("next-page").hidden = end === total;
    const open = this.examples.filter(isOpen).length;
    listEnd.hidden = end < total;
    listEnd.replaceChildren(
      !total ? "Nothing to show here." : open ? "This is the end of the list. " : "This list is done. ",
      open ? button(`Go to the ${counted(open, "open row")}`, () => this.goTo(this.nextOpen(-1))) : "",
    );
  },

  /** After decisions have changed, here or in another tab. Only places that are still out of sight get other rows. */
  update() {
    const inSight = this.cards.findLastIndex(({ node }) => node.getBoundingClientRect().top < innerHeight);
    this.settled = Math.max(this.settled, this.start + inSight + 1, this.current + 2);
    if (isRanked() || filters.view === "decisions") {
      const kept = this.examples.slice(0, isRanked() ? this.settled : Infinity);
      const all = [...new Set([...kept, ...selectExamples()])];
      this.examples = isRanked() ? all.slice(0, this.examples.length) : all;
    }
    this.draw();
  },

  card() {
    return this.cards[this.current - this.start];
  },

  mark(place) {
    document.querySelector(".current")?.classList.remove("current");
    this.current = place;
    (this.card()?.node ?? listEnd).classList.add("current");
  },

  /** Make a place current, and bring it into view from its top. */
  goTo(place) {
    this.mark(Math.max(0, Math.min(place, this.examples.length)));
    if (!this.card()) this.draw();
    const node = this.card()?.node ?? listEnd;
    const { top, bottom } = node.getBoundingClientRect();
    if (top < coveredHeight() || bottom > innerHeight)
      node.scrollIntoView({ block: this.card() ? "start" : "center" });
    node.focus({ preventScroll: true });
  },

  /** Go on to the next open row. The list of decisions has none, so there the card stays. */
  advance() {
    this.goTo(filters.view === "decisions" ? this.current : this.nextOpen(this.current));
  },

  /** If the current card was scrolled out of sight, move to an open one in sight, or back, and return false. */
  confirmInSight() {
    const isInSight = ({ node }) => {
      const { top, bottom, height } = node.getBoundingClientRect();
      const room = innerHeight - coveredHeight();
      return Math.min(bottom, innerHeight) - Math.max(top, coveredHeight()) >= Math.min(height, room) / 2;
    };
    if (this.card() && isInSight(this.card())) return true;
    const isWanted = (card) => isInSight(card) && (isOpen(card.example) || filters.view === "decisions");
    const place = this.card() ? this.cards.findIndex(isWanted) : -1;
    this.goTo(place < 0 ? this.current : this.start + place);
    return false;
  },

  undo() {
    const example = undo();
    if (example === undefined) return;
    if (!this.examples.includes(example) && selectExamples().includes(example)) this.rebuild(); // it was hidden as decided
    if (this.examples.includes(example)) return this.goTo(this.examples.indexOf(example));
    notify("undone", `The last decision, on row ${rowNumbers[example]}, was taken back.`);
    byId("undone").scrollIntoView({ block: "nearest" });
  },
};

/** How much of the window's top the toolbar hides once it sticks there. */
function coveredHeight() {
  return getComputedStyle(byId("toolbar")).position === "sticky" ? byId("toolbar").offsetHeight : 0;
}
