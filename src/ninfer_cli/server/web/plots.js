// The server's last minute, drawn from successive answers of /stats.

import { duration, number, percent, tokens } from "./format.js";
import { build, node } from "./tree.js";

const SECONDS = 60;
const HEIGHT = 100;
const SVG = "http://www.w3.org/2000/svg";

let samples = [];
let previous = null; // The answer that rates are taken from.
let latest = null;

// What happens until the next answer is not known to the second, so no rate is taken across that gap.
export function skipStats() {
  previous = null;
}

export function plotStats(stats) {
  const { uptime_seconds: time, counters, occupancy, capacity } = stats;
  if (!continues(stats)) [samples, previous] = [[], null];
  previous ??= stats;
  const gained = (name) => counters[name] - previous.counters[name];
  const sample = {
    time,
    speed: gained("generated_tokens") / (time - previous.uptime_seconds) || 0,
    running: occupancy.pages_running / occupancy.pages,
    held: (occupancy.pages_running + occupancy.pages_cached) / occupancy.pages,
    hit: gained("prompt_tokens") > 0 ? gained("cached_tokens") / gained("prompt_tokens") : null,
  };
  samples = [...samples.filter((each) => each.time >= time - SECONDS), sample];
  previous = latest = stats;

  const peak = Math.max(...samples.map((each) => each.speed));
  const speed = curve((each) => each.speed / (1.1 * peak || 1));
  draw("speed", `${number(sample.speed)} tok/s`, `All requests together; peak ${number(peak)}`, speed);
  const pages = { faint: curve((each) => each.held).area, ...curve((each) => each.running) };
  const shares = `${percent(sample.running)} running, ${percent(sample.held - sample.running)} cached`;
  draw("kv", percent(sample.held), shares, pages);
  const { prompt_tokens: prompts, cached_tokens: cached } = counters;
  const hits = { track: bars(() => 1), bar: bars((each) => each.hit) };
  const totals = `${number(cached)} of ${number(prompts)} prompt tokens`;
  draw("hits", prompts ? percent(cached / prompts) : "–", totals, hits);
  listFacts({
    Running: `${number(stats.requests.running)} of ${number(capacity.slots)}`,
    Waiting: number(stats.requests.waiting),
    Requests: number(counters.requests),
    Context: tokens(capacity.max_context),
    "KV cache": tokens(capacity.kv_tokens),
    Uptime: duration(1000 * time),
  });
}

// False after a restart, or for another model.
function continues({ model, uptime_seconds: time, counters }) {
  const grown = (name) => counters[name] >= latest.counters[name];
  return model === latest?.model && time > latest.uptime_seconds && ["generated_tokens", "prompt_tokens"].every(grown);
}

function point(sample, share) {
  return `${(SECONDS + sample.time - samples.at(-1).time).toFixed(2)},${(HEIGHT * (1 - share)).toFixed(1)}`;
}

function curve(shareOf) {
  const line = `M${samples.map((each) => point(each, shareOf(each))).join("L")}`;
  return { area: `${line}V${HEIGHT}L${point(samples[0], 0)}Z`, line };
}

// One for each moment at which prompts came.
function bars(shareOf) {
  const prompted = samples.filter((each) => each.hit !== null);
  return prompted.map((each) => `M${point(each, shareOf(each))}h-0.8V${HEIGHT}h0.8Z`).join("");
}

// `paths` are outlines by their CSS class, the lowest first.
function draw(id, value, note, paths) {
  const figure = document.getElementById(id);
  figure.querySelector("strong").textContent = value;
  figure.querySelector("p").textContent = note;
  const svg = figure.querySelector("svg");
  svg.setAttribute("viewBox", `0 0 ${SECONDS} ${HEIGHT}`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.replaceChildren();
  for (const [name, outline] of Object.entries({ grid: `M0,0H${SECONDS}M0,${HEIGHT / 2}H${SECONDS}`, ...paths })) {
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("class", name);
    path.setAttribute("d", outline);
  }
}

function listFacts(facts) {
  const rows = Object.entries(facts).flatMap(([name, value]) => [node("dt", [name]), node("dd", [value])]);
  document.getElementById("facts").replaceChildren(...rows.map(build));
}
