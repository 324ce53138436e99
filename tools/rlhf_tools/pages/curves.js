// The viewer's curves, which uPlot draws.
"use strict";

/** Write a number with three digits, however small it is. */
function figure(value) {
  if (value === null || value === undefined) return "none";
  return String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

// These are Okabe and Ito's colours, which colour-blind readers can tell apart. Each run has its own dashes too.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#e69f00", "#56b4e9"];
const DASHES = [["solid", []], ["dashed", [7, 4]], ["dotted", [2, 3]]];

function drawChart(chart, box) {
  const runs = [...data.runs.keys()].filter((run) => chart.lines[run].some((value) => value !== null));
  const series = runs.map((run) => ({
    label: data.runs[run].name,
    stroke: COLOURS[run % COLOURS.length],
    dash: DASHES[run % DASHES.length][1].map((length) => length * devicePixelRatio),
    width: 2,
    spanGaps: true,
    points: { show: chart.lines[run].filter((value) => value !== null).length === 1 },
    value: (plot, value) => (value === null ? "–" : figure(value)),
  }));
  const wholeNumbers = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);
  const options = {
    width: box.clientWidth,
    height: 190,
    series: [{ label: "update", value: (plot, value) => value ?? "–" }, ...series],
    // Left to itself, uPlot would draw a line of zeros under an axis that goes up to 100.
    scales: { x: { time: false }, y: chart.lines.flat().some(Boolean) ? {} : { range: [-1, 1] } },
    axes: [
      { incrs: wholeNumbers, size: 30 },
      { size: 62, values: (plot, ticks) => ticks.map((tick) => String(Number(tick.toPrecision(6)))) },
    ],
    legend: { markers: { dash: (plot, line) => DASHES[runs[line - 1] % DASHES.length]?.[0] } },
    cursor: { y: false, drag: { x: false } },
  };
  const plot = new uPlot(options, [chart.updates, ...runs.map((run) => chart.lines[run])], box);
  plot.over.addEventListener("click", (event) => {
    const point = plot.posToIdx(event.offsetX);
    const distance = (run) => Math.abs(plot.valToPos(chart.lines[run][point], "y") - event.offsetY);
    const [run] = runs.filter((run) => chart.lines[run][point] !== null).sort((a, b) => distance(a) - distance(b));
    if (run !== undefined) jump({ run: data.runs[run].name, update: chart.updates[point], section: "rollouts" });
  });

  const ends = runs.map((run) => {
    const values = chart.lines[run].filter((value) => value !== null);
    return `${data.runs[run].name} goes from ${figure(values[0])} to ${figure(values.at(-1))}`;
  });
  box.setAttribute("role", "img");
  box.setAttribute("aria-label", `${chart.title}: ${ends.join("; ")}.`);
  return plot;
}

// A chart is drawn when it first has a width, which for the other metrics is when they are opened.
data.charts.forEach((chart, number) => {
  const box = byId(`chart-${number}`);
  let plot = null;
  const fit = () => {
    if (!box.clientWidth || box.closest("details:not([open])")) return;
    plot ??= drawChart(chart, box);
    if (plot.width !== box.clientWidth) plot.setSize({ width: box.clientWidth, height: plot.height });
  };
  fit();
  addEventListener("resize", fit);
  byId("other-metrics")?.addEventListener("toggle", fit);
});
