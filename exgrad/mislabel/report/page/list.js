// The list of cards, a page at a time, and which card is current. The list is chosen again only when the reader
// changes a filter: a card that vanished on being decided would put an unread one under the pointer.

const PAGE_SIZE = 50;

const list = {
  items: [],
  cards: [], // of the page that is shown
  start: 0, // the item that this page begins with
  current: 0,

  /** Apply the filters, and begin at the first item that is still open. */
  rebuild() {
    this.items = selectItems();
    this.current = Math.max(
      0,
      this.items.findIndex((item) => !isDecided(item)),
    );
    this.draw();
  },

  draw() {
    this.start = this.current - (this.current % PAGE_SIZE);
    const items = this.items.slice(this.start, this.start + PAGE_SIZE);
    this.cards = items.map((item, place) => {
      const card = new Card(item, { blind: filters.view === "audit", onSeparate: () => this.separate(place) });
      card.node.addEventListener("focusin", () => this.mark(this.start + place));
      return card;
    });
    const nodes = this.cards.map((card) => card.node);
    const boundary = this.firstUnflagged() - this.start;
    if (boundary >= 0 && boundary < nodes.length)
      nodes.splice(boundary, 0, byId("boundary").content.cloneNode(true));
    byId("cards").replaceChildren(...nodes);
    this.mark(this.current);

    const end = this.start + items.length;
    byId("range").textContent = items.length
      ? `${withCommas(this.start + 1)} to ${withCommas(end)} of ${withCommas(this.items.length)}`
      : "Nothing to show here.";
    byId("previous-page").hidden = this.start === 0;
    byId("next-page").hidden = end === this.items.length;
  },

  firstUnflagged() {
    const isRanked = filters.view === "suspects" && filters.sort === "score";
    return isRanked ? this.items.findLastIndex(([example]) => detailsOf(example)?.flagged) + 1 : -1;
  },

  separate(place) {
    const item = this.items[this.start + place];
    separated.add(conflictOf.get(item[0]));
    this.items.splice(this.start + place, 1, ...item.map((example) => [example]));
    this.draw();
    this.goTo(this.start + place);
  },

  /** The list of decisions grows at its end when a file is loaded, or another tab decides. */
  addNewDecisions() {
    const listed = new Set(this.items.flat());
    const added = selectItems().filter(([example]) => !listed.has(example));
    if (!added.length) return;
    this.items = [...this.items, ...added];
    this.draw();
  },

  card() {
    return this.cards[this.current - this.start];
  },

  mark(index) {
    this.card()?.node.classList.remove("current");
    this.current = index;
    this.card()?.node.classList.add("current");
  },

  /** Make an item current, and bring it into view from its top. */
  goTo(index) {
    if (!this.items.length) return;
    this.mark(Math.max(0, Math.min(index, this.items.length - 1)));
    if (!this.card()) this.draw();
    const { node } = this.card();
    const { top, bottom } = node.getBoundingClientRect();
    if (top < coveredHeight() || bottom > innerHeight) node.scrollIntoView({ block: "start" });
    node.focus({ preventScroll: true });
  },

  /** If the current card was scrolled out of sight, move to one in sight and return false. */
  confirmInSight() {
    const isInSight = ({ node }) => {
      const { top, bottom, height } = node.getBoundingClientRect();
      const room = innerHeight - coveredHeight();
      return Math.min(bottom, innerHeight) - Math.max(top, coveredHeight()) >= Math.min(height, room) / 2;
    };
    if (!this.card()) return false;
    if (isInSight(this.card())) return true;
    const place = this.cards.findIndex(isInSight);
    this.goTo(place < 0 ? this.current : this.start + place);
    return false;
  },

  undo() {
    const example = undo();
    if (example === undefined) return;
    const isIts = (item) => item.includes(example);
    if (!this.items.some(isIts) && selectItems().some(isIts)) this.rebuild(); // it was hidden as decided
    if (this.items.some(isIts)) return this.goTo(this.items.findIndex(isIts));
    notify("undone", `The last decision, on row ${rowNumbers[example]}, was taken back.`);
    byId("undone").scrollIntoView({ block: "nearest" });
  },
};

/** How much of the window's top the toolbar hides once it sticks there. */
function coveredHeight() {
  return getComputedStyle(byId("toolbar")).position === "sticky" ? byId("toolbar").offsetHeight : 0;
}
