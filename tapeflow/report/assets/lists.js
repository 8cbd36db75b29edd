// The overview, the summaries and the table of realizations.

function overviewView(report) {
  const figure = (value, label) => html("div", {}, html("strong", {}, value), note(label));
  return (shown) => {
    const all = report.realizations.length;
    const seconds = shown.flatMap(({ attempts }) => attempts).reduce((sum, attempt) => sum + attempt.seconds, 0);
    replace(
      byId("overview"),
      figure(count(shown.length), shown.length === all ? "realizations" : `of ${plural(all, "realization")}`),
      countStates(shown).map(([state, n]) => figure(count(n), badge(state))),
      stateBar(shown),
      figure(duration(seconds), "spent in tasks"),
    );
  };
}

/** A row of a summary may join several realizations, so only the filters on branches apply to it. */
function summaryView({ name, columns, points, rows, unfinished, problems }, filter) {
  const isNumeric = (i) => i >= points && rows.every((row) => isBlank(row[i]) || isNumber(row[i]));
  const table = sortableTable(columns.map((title, i) => ({ title, value: (row) => row[i], numeric: isNumeric(i) })));
  const remark = unfinished > 0 ? `Summary, without ${plural(unfinished, "realization")} not yet done` : "Summary";
  const complaints = problems.map((problem) => html("p", { class: "problem" }, problem));
  byId("summaries").append(html("section", {}, heading(name, remark), table.element, complaints));
  const choices = (row) =>
    columns
      .slice(0, points)
      .map((point, i) => [point, row[i]])
      .filter(([, branch]) => branch);
  return () => table.setRows(rows.filter((row) => allowsBranches(filter, choices(row))));
}

function realizationsView() {
  const measure = (title, value, format) => {
    return { title, value, show: (row) => (value(row) == null ? "" : format(value(row))), numeric: true };
  };
  const state = {
    title: "State",
    value: (row) => STATES_BY_URGENCY.indexOf(row.state),
    show: (row) => badge(row.state),
  };
  const columns = [
    { title: "Realization", value: (row) => row.key, show: (row) => link(row) },
    state,
    measure("Time", (row) => row.attempts.at(-1)?.seconds, duration),
    measure("Peak memory", (row) => row.attempts.at(-1)?.peakMemory, size),
    { title: "Reason", value: (row) => row.reasons[0]?.text.slice(0, 160) },
  ];
  const table = sortableTable(columns, state);
  const remark = note();
  replace(byId("realizations"), heading("Realizations", remark), table.element);
  return (shown) => {
    remark.textContent = shown.length > 0 ? "Click one for its values, log and attempts" : "None matches the filters";
    table.setRows(shown);
  };
}
