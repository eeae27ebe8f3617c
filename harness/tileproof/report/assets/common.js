// Users' text reaches the page only as text nodes.
const $ = (id) => document.getElementById(id);
const TONES = { failed: "bad", error: "bad", crashed: "bad", timeout: "bad", xfailed: "warn", inconclusive: "warn", unsupported: "plain", skipped: "plain", passed: "good" };

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function unpack(id) {
  const packed = atob($(id).textContent), bytes = new Uint8Array(packed.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = packed.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const { rows, details, trends } = await unpack("data");

const short = (value) => (value < 1e6 ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace("+", ""));
const whole = (value) => value.toLocaleString("en");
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
  { name: "modelled_cycles", title: "cycles (PyPTO's model, not measured)", format: whole },
  { name: "device", title: "device" },
  { name: "reason", title: "reason" },
].filter(({ name }) => rows[name] && (name !== "device" || new Set(rows.device).size > 1));

function shown({ name, format }, at) {
  const value = rows[name][at];
  return value === null ? "" : Array.isArray(value) ? value.join(", ") : format && value !== "inf" ? format(value) : value;
}
