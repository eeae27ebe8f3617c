// Users' text reaches the page only as text nodes.
const $ = (id) => document.getElementById(id);
const PAGE_ROWS = 50;
const STALE_HOURS = 24;
const TONES = { failed: "bad", error: "bad", crashed: "bad", timeout: "bad", xfailed: "warn", inconclusive: "warn", unsupported: "plain", skipped: "plain", passed: "good" };
const BIN_LABELS = ["≤1", "4", "16", "64", "256", "1k", "4k", "16k", "64k", "256k", "1M", "4M", "16M", "more", "NaN/∞"];

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const hours = (Date.now() - Date.parse(document.body.dataset.started)) / 36e5;
if (hours > STALE_HOURS) {
  $("age").textContent = `This run is ${hours < 48 ? `${Math.floor(hours)} hours` : `${Math.floor(hours / 24)} days`} old`;
  $("age").hidden = false;
}

const packed = atob($("data").textContent);
const bytes = new Uint8Array(packed.length);
for (let at = 0; at < bytes.length; at++) bytes[at] = packed.charCodeAt(at);
const { rows, details } = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

const short = (value) => String(Number(value.toPrecision(3)));
const percent = (value) => (value < 10 ? `${(100 * value).toFixed(1)}%` : `${short(value)}×`);
const duration = (value) => (value < 1e-3 ? `${short(value * 1e6)} µs` : value < 1 ? `${short(value * 1e3)} ms` : `${short(value)} s`);
const columns = [
  { name: "status", title: "status" },
  { name: "case_id", title: "case" },
  { name: "change", title: "change" },
  { name: "budget_used", title: "budget used", format: percent },
  { name: "max_ulp_error", title: "max error, ULP", format: short },
  { name: "seconds", title: "whole case", format: duration },
  { name: "kernel_seconds", title: `kernel time on ${rows.device[0]?.split(":")[0]} (synchronised, warm)`, format: duration },
  { name: "modelled_cycles", title: "cycles (PyPTO's model, not measured)", format: (value) => value.toLocaleString("en") },
  { name: "device", title: "device" },
  { name: "reason", title: "reason" },
].filter(({ name }) => rows[name] && (name !== "device" || new Set(rows.device).size > 1));

function shown({ name, format }, at) {
  const value = rows[name][at];
  return value === null ? "" : format && value !== "inf" ? format(value) : value;
}

const filters = { status: "any status", change: "any change", op: "any operator", dtype: "any type" };
for (const [name, title] of Object.entries(filters)) {
  const values = [...new Set(rows[name])].filter(Boolean).sort();
  $(name).append(new Option(title, ""), ...values.map((value) => new Option(value, value)));
}

const statuses = Object.keys(TONES);
const haystack = rows.case_id.map((id, at) => `${id} ${rows.reason[at]}`.toLowerCase());
let order = rows.case_id.map((_, at) => at), matching = [], first = 0;

function sortBy(column, header) {
  const direction = header.ariaSort ? (header.ariaSort === "ascending" ? -1 : 1) : column.format ? -1 : 1;
  const keys = rows[column.name].map((value) =>
    column.name === "status" ? statuses.indexOf(value) : !column.format ? value : value === "inf" ? Infinity : (value ?? direction * Infinity));
  order.sort((a, b) => (keys[a] < keys[b] ? -direction : keys[a] > keys[b] ? direction : 0));
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
  filter();
}

function filter() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const chosen = Object.keys(filters).map((name) => [rows[name], $(name).value]).filter(([, value]) => value);
  matching = order.filter((at) => chosen.every(([values, value]) => values[at] === value) && words.every((word) => haystack[at].includes(word)));
  showFrom(0);
}

function cell(column, at) {
  if (column.name === "case_id") {
    return make("td", { className: "id" }, make("button", { className: "link", onclick: () => open(at) }, rows.case_id[at]));
  }
  const tone = column.name === "status" ? TONES[rows.status[at]] : "";
  return make("td", { className: column.format ? "number" : `${column.name} ${tone}` }, shown(column, at));
}

function showFrom(start) {
  first = start;
  const part = matching.slice(first, first + PAGE_ROWS);
  $("table").tBodies[0].replaceChildren(...part.map((at) => make("tr", {}, ...columns.map((column) => cell(column, at)))));
  $("count").textContent = part.length ? `${first + 1} to ${first + part.length} of ${matching.length.toLocaleString("en")}` : "No case matches";
  $("previous").disabled = !first;
  $("next").disabled = first + PAGE_ROWS >= matching.length;
}

function cellsPicture({ cells, tiled }) {
  const size = Math.min(22, Math.floor(430 / cells[0].length) - 1, Math.floor(220 / cells.length));
  const grid = make("div", { className: "cells" }, ...cells.flat().map((share) =>
    make("i", { title: `${share}% wrong`, style: `--share:${share && 30 + 0.7 * share}%` })));
  grid.style = `--size:${size}px; grid-template-columns:repeat(${cells[0].length}, ${size}px)`;
  const title = tiled ? "Wrong elements over the tile grid" : "Wrong elements over the output (its tiles are unknown)";
  return make("figure", {}, make("h3", {}, title), grid);
}

function histogram(counts) {
  const most = Math.max(...counts);
  const bars = counts.map((count, at) =>
    make("span", {}, count ? String(count) : "", make("i", { style: `height:${(85 * count) / most}px` }), BIN_LABELS[at]));
  return make("figure", {}, make("h3", {}, "Error in ULP, of a sample of the wrong elements"), make("div", { className: "bars" }, ...bars));
}

function open(at) {
  const id = rows.case_id[at], found = Object.hasOwn(details, id) ? details[id] : {};
  const block = (title, text, className = "") => (text ? [make("h3", {}, title), make("pre", { className }, text)] : []);
  const facts = columns.filter((column) => !["case_id", "reason"].includes(column.name) && shown(column, at) !== "");
  const replay = found.replay || `tileproof replay '${id.replaceAll("'", "'\\''")}' --run ${document.body.dataset.run}`;
  $("case").replaceChildren(
    make("button", { className: "close", onclick: () => $("case").close() }, "Close"),
    make("h2", {}, id),
    make("p", { className: "quiet" }, facts.map((column) => `${column.title}: ${shown(column, at)}`).join(" · ")),
    ...block("Diagnosis", found.diagnosis || rows.reason[at]),
    make("div", { className: "charts" }, ...(found.cells ? [cellsPicture(found)] : []), ...(found.histogram ? [histogram(found.histogram)] : [])),
    ...block("Replay", rows.dtype[at] && replay, "command"),
    ...block("The kernel's source", found.source),
  );
  $("case").showModal();
}

for (const column of columns) {
  const header = make("th", { className: column.format ? "number" : "" });
  header.append(make("button", { className: "link", onclick: () => sortBy(column, header) }, column.title));
  $("table").tHead.rows[0].append(header);
}
$("filters").oninput = filter;
$("filters").onsubmit = (event) => event.preventDefault();
$("filters").onreset = () => setTimeout(filter);
$("previous").onclick = () => showFrom(first - PAGE_ROWS);
$("next").onclick = () => showFrom(first + PAGE_ROWS);
document.body.addEventListener("click", ({ target }) => {
  if (target.dataset.case) return open(rows.case_id.indexOf(target.dataset.case));
  if (!target.dataset.op && !target.dataset.change) return;
  $("search").value = "";
  for (const name of Object.keys(filters)) $(name).value = target.dataset[name] ?? "";
  filter();
  $("cases").scrollIntoView();
});
sortBy(columns[0], $("table").tHead.rows[0].cells[0]);
