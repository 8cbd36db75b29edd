// A sortable table that draws one page at a time, however many rows it has.

const PAGE_ROWS = 25;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

const isBlank = (value) => value == null || value === "";
const isNumber = (value) => !Number.isNaN(Number(value));

/** Numbers by size, so that 1e-4 comes before 0.5; then text; blanks last in either direction. */
function sortRows(rows, column, direction) {
  const keyed = rows.map((row) => {
    const value = column.value(row);
    return { row, value, rank: isBlank(value) ? 2 : isNumber(value) ? 0 : 1 };
  });
  const compare = (a, b) => [() => a.value - b.value, () => naturally(a.value, b.value), () => 0][a.rank]();
  return keyed.sort((a, b) => a.rank - b.rank || direction * compare(a, b)).map(({ row }) => row);
}

/**
 * Columns are {title, value(row), show(row)?, numeric?}; `value` is what sorts.
 * Returns the element, and `setRows` to fill it. The order chosen outlasts a change of rows.
 */
function sortableTable(columns, firstSortedBy = null) {
  let [rows, sorted, page, sortColumn, direction] = [[], [], 0, null, 1];
  const align = (column) => ({ class: column.numeric ? "number" : null });
  const headers = columns.map((column) =>
    html("th", align(column), html("button", { type: "button", onclick: () => sortBy(column) }, column.title)),
  );
  const body = html("tbody", {});
  const scroller = html(
    "div",
    { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, headers)), body),
  );
  const place = note();
  const turn = (label, by) => html("button", { type: "button", class: "chip", onclick: () => draw(page + by) }, label);
  const [previous, next] = [turn("Previous", -1), turn("Next", 1)];
  const pager = html("div", { class: "pager" }, place, previous, next);

  function sortBy(column) {
    direction = column === sortColumn ? -direction : 1;
    sortColumn = column;
    headers.forEach((header, i) => {
      header.ariaSort = columns[i] !== column ? null : direction > 0 ? "ascending" : "descending";
    });
    setRows(rows);
  }

  function setRows(newRows) {
    rows = newRows;
    sorted = sortColumn ? sortRows(rows, sortColumn, direction) : rows;
    draw(0);
  }

  function draw(newPage) {
    page = newPage;
    const [first, end] = [page * PAGE_ROWS, Math.min(rows.length, (page + 1) * PAGE_ROWS)];
    const cells = (row) => columns.map((column) => html("td", align(column), (column.show ?? column.value)(row)));
    replace(
      body,
      sorted.slice(first, end).map((row) => html("tr", {}, cells(row))),
    );
    place.textContent = `${count(first + 1)}–${count(end)} of ${count(rows.length)}`;
    scroller.hidden = rows.length === 0;
    [previous.disabled, next.disabled, pager.hidden] = [page === 0, end === rows.length, rows.length <= PAGE_ROWS];
  }

  if (firstSortedBy) sortBy(firstSortedBy);
  return { element: html("div", {}, scroller, pager), setRows };
}
