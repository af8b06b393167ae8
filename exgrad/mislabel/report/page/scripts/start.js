// The start of the page, and what it hears from other tabs and from the browser.

function connectWindow() {
  let reloading;
  const reloadSoon = () => {
    clearTimeout(reloading);
    reloading = setTimeout(reloadDecisions, 30); // a loaded file raises an event per decision
  };
  addEventListener("storage", reloadSoon);
  addEventListener("focus", reloadSoon);
  addEventListener("hashchange", () => {
    readFilters();
    showView();
  });
  addEventListener("pageshow", ({ persisted }) => persisted && reloadDecisions());
  addEventListener("beforeunload", (event) => storage.isBroken && notDownloaded().length && event.preventDefault());
  document.addEventListener("keydown", onKey);
  document.addEventListener("decisions", () => {
    list.update();
    showStatus();
  });
}

history.scrollRestoration = "manual";
connectToolbar();
connectWindow();
listClassKeys();
readFilters();
showView();
if (list.current > 0 && !byId("notices").childElementCount) list.goTo(list.current);
