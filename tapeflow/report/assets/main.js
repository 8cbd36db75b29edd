// Reads the data, builds the views, and redraws them all when a filter changes.
// page.py joins this folder's scripts into one module, with this one last.

async function readReport() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  const report = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  report.realizations.forEach((realization, index) => {
    const choices = realization.branches.map((choice) => choice.join(".")).join("+");
    const searchText = `${realization.key} ${choices}`.toLowerCase();
    Object.assign(realization, { index, searchText, curves: new Map(realization.curves) });
  });
  return report;
}

function switchTheme() {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
}

function start(report) {
  const plans = report.plans.length > 0 ? `Plan ${report.plans.join(", ")} · ` : "";
  byId("about").textContent = `${plans}${moment(report.written)}`;
  byId("theme").addEventListener("click", switchTheme);

  const filter = newFilter(report);
  const redraw = () => {
    const shown = applyFilter(filter, report.realizations);
    for (const view of views) view(shown);
  };
  // The charts come last, since they take the width that the others leave.
  const views = [
    filtersView(report, filter, redraw),
    overviewView(report),
    graphView(report, filter, redraw),
    ...report.summaries.map((summary) => summaryView(summary, filter)),
    realizationsView(),
    curvesView(report),
    timelineView(report),
  ];
  redraw();
  addEventListener("resize", redraw);
  detailView(report);
}

start(await readReport());
