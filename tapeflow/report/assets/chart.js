// One line chart. A series is {realization, colour, segments}; a point is [step, value], with null for NaN.

const CHART = { height: 150, left: 46, right: 12, top: 8, bottom: 20 };
const MOST_DOTS = 24;

function chart(series, width, logarithmic) {
  const isDrawn = ([, value]) => value !== null && (!logarithmic || value > 0);
  const points = series.flatMap(({ segments }) => segments.flat());
  if (points.length === 0) return note("No realization shown has this curve.");
  const [right, bottom] = [width - CHART.right, CHART.height - CHART.bottom];
  const steps = widen(extent(points.map(([step]) => step)), 0);
  const x = linearScale(steps, [CHART.left, right]);
  const y = valueAxis(
    points.filter(isDrawn).map(([, value]) => value),
    logarithmic,
    [bottom, CHART.top],
  );
  const place = ([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`;

  function draw({ colour, segments }) {
    const { kept, undone } = splitAtRollbacks(segments);
    const path = (d, kind) => svg("path", { class: `curve ${kind} ${colour}`, d });
    const trace = (part) =>
      part.map((point, i) => (isDrawn(point) ? (i && isDrawn(part[i - 1]) ? "L" : "M") + place(point) : "")).join("");
    const dots = kept.length <= MOST_DOTS && (colour !== "series-rest" || kept.length === 1);
    const diverged = kept.find(([, value]) => value === null);
    return [
      undone.map((part) => path(trace(part), "undone")),
      path(trace(kept), "kept"),
      dots &&
        path(
          kept
            .filter(isDrawn)
            .map((point) => `M${place(point)}h0`)
            .join(""),
          "dots",
        ),
      diverged && svg("text", { class: `diverged ${colour}`, x: x(diverged[0]), y: 16, "text-anchor": "end" }, "NaN"),
    ];
  }

  const stepTicks = multiples(roundStep((steps[1] - steps[0]) / Math.max(2, width / 60)), ...steps);
  const cursor = svg("line", { class: "cursor", y1: CHART.top, y2: bottom, visibility: "hidden" });
  const onpointermove = (event) => {
    const { left, top } = pointer(event);
    const pixel = Math.max(CHART.left, Math.min(right, left));
    fill(cursor, { x1: pixel, x2: pixel, visibility: "visible" }, []);
    showTooltip(
      event,
      readings(series, x.invert(pixel), (value) => Math.abs(y(value) - top)),
    );
  };
  const onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    hideTooltip();
  };
  return svg(
    "svg",
    { width, height: CHART.height, role: "img", onpointermove, onpointerleave },
    y.ticks.map((value) => [
      svg("line", { class: "grid", x1: CHART.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: CHART.left - 6, y: y(value) + 4, "text-anchor": "end" }, brief(value)),
    ]),
    stepTicks.map((step) => svg("text", { x: x(step), y: CHART.height - 4, "text-anchor": "middle" }, brief(step))),
    cursor,
    series.toReversed().map(draw),
  );
}

/** A range with a margin, and with some room even when it is a single value. */
function widen([low, high], margin) {
  const room = (high - low) * margin + (high === low ? Math.abs(low) / 10 || 1 : 0);
  return [low - room, high + room];
}

/** A function from values to pixels, with `ticks`. */
function valueAxis(values, logarithmic, pixels) {
  const [forward, back] = logarithmic ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  const range = widen(values.length ? extent(values.map(forward)) : [0, 1], 0.05);
  const scale = linearScale(range, pixels);
  const [low, high] = range.map(back);
  const ticks =
    logarithmic && range[1] - range[0] >= 2
      ? multiples(Math.ceil((range[1] - range[0]) / 5), ...range).map(back)
      : multiples(roundStep((high - low) / 5), low, high);
  return Object.assign((value) => scale(forward(value)), { ticks });
}

/** After a rollback, the steps that were done again no longer belong to the curve; they are drawn dotted. */
function splitAtRollbacks(segments) {
  let kept = [];
  const undone = [];
  for (const segment of segments) {
    const cut = kept.findIndex(([step]) => step >= segment[0][0]);
    if (cut >= 0) undone.push(kept.slice(Math.max(0, cut - 1)));
    kept = (cut >= 0 ? kept.slice(0, cut) : kept).concat(segment);
  }
  return { kept, undone };
}

/** Each coloured series' value nearest to a step, and that of the grey series nearest to the pointer. */
function readings(series, step, distance) {
  const nearest = (items, measure) => items.reduce((best, item) => (measure(item) < measure(best) ? item : best));
  const found = series.map((line) => {
    return { ...line, point: nearest(splitAtRollbacks(line.segments).kept, ([at]) => Math.abs(at - step)) };
  });
  const grey = found.filter(({ colour }) => colour === "series-rest");
  const listed = found.filter(({ colour }) => colour !== "series-rest");
  if (grey.length > 0) listed.push(nearest(grey, ({ point }) => distance(point[1])));
  return listed.map(({ realization, colour, point: [at, value] }) => {
    const reading = html("b", {}, value === null ? "NaN" : brief(value), note(` at ${count(at)}`));
    return html("div", { class: "row" }, swatch(colour), realization.key, reading);
  });
}
