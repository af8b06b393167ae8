// The toolbar: its lists, filters and status.

function showStatus() {
  const decided = decisions.byExample.size;
  const pending = notDownloaded().length;
  byId("status").textContent = `${withCommas(list.examples.length)} shown, ${withCommas(decided)} decided`;
  byId("saved").textContent = pending
    ? `${counted(pending, "change")} not downloaded`
    : decided
      ? "All downloaded"
      : "";
  byId("saved").classList.toggle("given", pending > 0);
  byId("download").disabled = !decided && !pending;
  byId("undo").disabled = !undoSteps.length;
  byId("storage-warning").hidden = !storage.isBroken;
  showAuditResult();
}

function showView() {
  document.body.dataset.view = filters.view;
  for (const tab of document.querySelectorAll("#views button")) tab.ariaPressed = tab.value === filters.view;
  list.rebuild();
  showStatus();
  notify("undone");
  showOffers(filters.view === "decisions");
}

function changeFilters(changes) {
  writeFilters(changes);
  showView();
  const listTop = byId("list").getBoundingClientRect().top - coveredHeight();
  if (listTop < 0) scrollBy(0, listTop);
}

/** Begin a view from elsewhere on the page, without the filters of before. */
function openView(changes) {
  changeFilters({ ...DEFAULT_FILTERS, ...changes });
  list.goTo(list.current);
}

let clickedMenu = null; // it has the focus, even if it was closed unchanged, but keys are meant for the list

/** A filter's menu takes keys only from a reader who works it by keys. */
function releaseKeys(menu) {
  let byKeys = false;
  menu.addEventListener("keydown", () => (byKeys = true));
  menu.addEventListener("pointerdown", () => ([clickedMenu, byKeys] = [menu, false]));
  menu.addEventListener("blur", () => ([clickedMenu, byKeys] = [null, false]));
  menu.addEventListener("change", () => byKeys || menu.blur());
}

function connectToolbar() {
  for (const tab of document.querySelectorAll("#views button")) {
    tab.onclick = () => changeFilters({ ...DEFAULT_FILTERS, view: tab.value });
  }
  for (const name of CONTROLS) {
    const control = byId(name);
    control.addEventListener(name === "search" ? "input" : "change", () =>
      changeFilters({ [name]: control.value }),
    );
    if (name !== "search") releaseKeys(control);
  }
  byId("undecided").onchange = ({ target }) => changeFilters({ undecided: target.checked ? "1" : "" });
  for (const pair of document.querySelectorAll("#confusions [data-label]")) {
    pair.onclick = () => openView({ filter: pair.dataset.label, suggested: pair.dataset.suggested });
  }
  byId("start-audit").onclick = () => openView({ view: "audit" });
  byId("undo").onclick = () => list.undo();
  byId("show-help").onclick = () => byId("help").showModal();
  byId("close-help").onclick = () => byId("help").close();
  byId("enlarged").onclick = () => byId("enlarged").close();
  byId("download").onclick = downloadDecisions;
  byId("load").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => loadChosenFile(target);
  // The second click of a double click would land on the next page.
  byId("next-page").onclick = ({ detail }) => detail > 1 || list.goTo(list.start + PAGE_SIZE);
  byId("previous-page").onclick = ({ detail }) => detail > 1 || list.goTo(list.start - PAGE_SIZE);
  byId("cards").addEventListener("click", ignoreStrayClick, { capture: true });
  addEventListener("click", ({ target, detail }) => detail === 1 && (lastClicked = target), { capture: true });
  new ResizeObserver(() => {
    document.documentElement.style.scrollPaddingTop = `${coveredHeight() + 8}px`;
  }).observe(byId("toolbar"));
}

let lastClicked = null;

/** The first click of a double click may scroll or redraw the list; the second must not decide what arrives. */
function ignoreStrayClick(event) {
  if (event.detail > 1 && event.target !== lastClicked && event.target.closest("button, .menu"))
    event.stopPropagation();
}
