// The filters at the side, which choose the realizations that every view shows.

const MOST_CHIPS = 16;

function newFilter(report) {
  const branches = new Map(report.branchPoints.map(([name]) => [name, new Set()]));
  return { words: [], states: new Set(), tasks: new Set(), branches };
}

const allows = (chosen, value) => !chosen?.size || chosen.has(value);

/** As in a plan, a branch point that a realization lacks does not exclude it, so shared ancestors stay in view. */
const allowsBranches = (filter, choices) =>
  choices.every(([point, branch]) => allows(filter.branches.get(point), branch));

function applyFilter(filter, realizations) {
  return realizations.filter(
    (realization) =>
      allows(filter.states, realization.state) &&
      allows(filter.tasks, realization.task) &&
      allowsBranches(filter, realization.branches) &&
      filter.words.every((word) => realization.searchText.includes(word)),
  );
}

function filtersView(report, filter, changed) {
  const search = html("input", { type: "search", placeholder: "Search", "aria-label": "Search realizations" });
  search.addEventListener("input", () => {
    filter.words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    changed();
  });
  const sets = [filter.states, filter.tasks, ...filter.branches.values()];
  const groups = html("div", {});
  const clear = html("button", { type: "button", class: "link" }, "Clear filters");
  clear.addEventListener("click", () => {
    sets.forEach((set) => set.clear());
    [filter.words, search.value] = [[], ""];
    drawGroups();
    changed();
  });

  function drawGroups() {
    const stateChip = ([state, n]) => toggle(filter.states, state, changed, [badge(state), note(count(n))]);
    replace(
      groups,
      fieldset("State", html("div", { class: "chips states" }, countStates(report.realizations).map(stateChip))),
      report.branchPoints.map(([name, branches]) => branchGroup(name, branches, filter.branches.get(name), changed)),
    );
  }

  drawGroups();
  fill(byId("filters"), { onsubmit: (event) => event.preventDefault() }, [search, groups, clear]);
  return () => (clear.hidden = filter.words.length === 0 && sets.every((set) => set.size === 0));
}

const fieldset = (title, ...content) => html("fieldset", { name: title }, html("legend", {}, title), content);

/** A branch point with thousands of branches gets a search box of its own. */
function branchGroup(name, branches, chosen, changed) {
  const chips = html("div", { class: "chips" });
  const find = html("input", {
    type: "search",
    placeholder: "Find a branch",
    "aria-label": `Find a branch of ${name}`,
  });

  function draw() {
    const found = branches.filter((branch) => branch.toLowerCase().includes(find.value.trim().toLowerCase()));
    const listed = new Set([...found.slice(0, MOST_CHIPS), ...chosen]);
    const more = found.length > MOST_CHIPS && note(`and ${count(found.length - MOST_CHIPS)} more`);
    replace(
      chips,
      [...listed].map((branch) => toggle(chosen, branch, changed)),
      more,
    );
  }

  find.addEventListener("input", draw);
  draw();
  return fieldset(name, branches.length > MOST_CHIPS && find, chips);
}
