// The panel about one realization. The address names it, so links and the back button work.

const MOST_RELATIVES = 12;

function detailView(report) {
  const byAddress = new Map(report.realizations.map((realization) => [address(realization), realization]));
  const sources = new Map(report.sources);
  const panel = byId("detail");

  function open() {
    const realization = byAddress.get(location.hash);
    panel.hidden = !realization;
    hideTooltip();
    if (!realization) return;
    const children = report.realizations.filter(({ parents }) => parents.includes(realization.index));
    const parents = realization.parents.map((index) => report.realizations[index]);
    replace(
      panel,
      html(
        "div",
        { class: "heading" },
        html("h2", {}, realization.key),
        badge(realization.state),
        html("button", { type: "button", class: "chip", onclick: close }, "Close"),
      ),
      html(
        "div",
        { class: "chips" },
        realization.branches.map((choice) => html("span", { class: "chip" }, choice.join(": "))),
      ),
      part("Why", realization.reasons, (reasons) => html("ul", {}, reasons.map(reasonItem))),
      realization.logs.map(logPart),
      realization.problem !== "" && html("p", { class: "problem" }, realization.problem),
      part("Attempts", realization.attempts, attemptTable),
      part("Values", realization.values, valueTable),
      part("Depends on", parents, relatives),
      part("Used by", children, relatives),
      part("Source", sources.get(realization.task), (tokens) => html("pre", { class: "source" }, highlighted(tokens))),
      part("Folder", realization.folder, (folder) => html("code", {}, `${report.outputRoot}/${folder}`)),
    );
    for (const log of panel.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
    panel.scrollTop = 0;
    panel.focus();
  }

  function close() {
    if (!panel.hidden) location.hash = "-"; // an empty one would scroll the page to its top
  }

  addEventListener("hashchange", open);
  addEventListener("keydown", (event) => event.key === "Escape" && close());
  open();
}

const part = (title, items, draw) => items.length > 0 && html("div", {}, html("h3", {}, title), draw(items));
const highlighted = (tokens) => tokens.map(([kind, text]) => (kind ? html("span", { class: kind }, text) : text));

function reasonItem({ text, detail }) {
  const kinds = { "+": "added", "-": "removed", "@": "comment" };
  const lines = detail.split("\n").map((line) => [kinds[line[0]], `${line}\n`]);
  return html("li", {}, text, detail !== "" && html("pre", {}, highlighted(lines)));
}

const logPart = ([name, text]) => part(`End of ${name}`, text, () => html("pre", { class: "log" }, text));

function attemptTable(attempts) {
  return plainTable(
    ["Started", "Outcome", "Time", "Peak memory", "Place"],
    attempts.map(({ start, state, outcome, seconds, peakMemory, place }) => [
      moment(start),
      html("span", { class: `badge ${state}` }, outcome),
      duration(seconds),
      peakMemory == null ? "" : size(peakMemory),
      place,
    ]),
  );
}

function valueTable(values) {
  const row = ([name, value, where]) => [html("code", {}, name), html("code", {}, value), note(where)];
  return plainTable(["Name", "Value", "Written at"], values.map(row));
}

function plainTable(titles, rows) {
  return html(
    "table",
    {},
    html(
      "thead",
      {},
      html(
        "tr",
        {},
        titles.map((title) => html("th", {}, title)),
      ),
    ),
    html(
      "tbody",
      {},
      rows.map((cells) =>
        html(
          "tr",
          {},
          cells.map((cell) => html("td", {}, cell)),
        ),
      ),
    ),
  );
}

function relatives(realizations) {
  const line = (realization) => html("div", {}, link(realization), " ", badge(realization.state));
  const more = realizations.length - MOST_RELATIVES;
  return [realizations.slice(0, MOST_RELATIVES).map(line), more > 0 && note(`and ${count(more)} more`)];
}
