// The long table, from the data that table.py wrote. Only one page of rows is ever in the document, and texts enter it
// as text nodes alone.
"use strict";

const PAGE_ROWS = 25;
const ARRAYS = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array };

const byId = (id) => document.getElementById(id);
const { rows, columns, filters } = JSON.parse(byId("table-data").textContent);
for (const column of columns) {
  const text = atob(column.data), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  column.values = new ARRAYS[column.type](bytes.buffer);
}
const names = columns[0], verdicts = columns.find((column) => column.kind === "verdict");
const searchable = names.labels.map((name) => name.toLowerCase());
const state = { sorted: null, descending: false, order: allRows(), kept: [], page: 0 };

function allRows() {
  return new Uint32Array(rows).map((_, row) => row);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function withShare(made, share) {
  made.style.setProperty("--share", share);
  return made;
}

const valueAt = (column, row) => (column.labels ? column.labels[column.values[row]] : column.values[row]);
const percent = (share) => `${share > 0 && share < 1 ? Math.min(Math.max(Math.round(100 * share), 1), 99) : 100 * share}%`;

const CELLS = {
  name: (name) => [Object.assign(element("span", "", name), { title: name })],
  text: (text) => [text],
  verdict: (verdict) => [element("span", `pill ${verdict}`, verdict)],
  video: (urls) => urls.split(" ").filter(Boolean).map((href) => Object.assign(element("a", "", "play"), { href })),
  whole: (value) => [value.toLocaleString("en")],
  number: (value) => [Number.isNaN(value) ? "" : Math.abs(value) >= 1000 ? value.toFixed(0) : value.toPrecision(3)],
  seconds: (value) => [value.toFixed(2)],
  rate: (share) => [withShare(element("span", "heat", percent(share)), share)],
  timeline(share, row) {
    const meter = element("span", `meter ${valueAt(verdicts, row)}`, withShare(element("span", ""), share));
    return [Object.assign(meter, { title: percent(share) })];
  },
};

function sortBy(column) {
  state.descending = state.sorted === column && !state.descending;
  state.sorted = column;
  const { values } = column, sign = state.descending ? -1 : 1, missing = (row) => Number.isNaN(values[row]);
  // Empty cells go last either way.
  state.order = allRows().sort((a, b) => missing(a) - missing(b) || sign * (values[a] - values[b]) || a - b);
  filter();
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matches = searchable.map((name) => words.every((word) => name.includes(word)));
  const chosen = filters.map(({ menu, options }) => options[menu.selectedIndex - 1]).filter(Boolean);
  const passes = (option, row) => {
    const value = columns[option.column].values[row];
    return "is" in option ? value === option.is : value > columns[option.above].values[row];
  };
  state.kept = state.order.filter((row) => matches[names.values[row]] && chosen.every((it) => passes(it, row)));
  showPage(0);
}

function showPage(wanted) {
  const count = state.kept.length, pages = Math.max(Math.ceil(count / PAGE_ROWS), 1);
  state.page = Math.min(Math.max(wanted, 0), pages - 1);
  const first = state.page * PAGE_ROWS, shown = [...state.kept.subarray(first, first + PAGE_ROWS)];
  const everything = byId("more").control.checked;
  for (const column of columns) {
    column.header.hidden = column.optional && !everything;
    column.header.ariaSort = column !== state.sorted ? null : state.descending ? "descending" : "ascending";
  }
  const visible = columns.filter((column) => !column.header.hidden);
  const cell = (column, row) => element("td", column.kind, ...CELLS[column.kind](valueAt(column, row), row));
  const lines = shown.map((row) => element("tr", "", ...visible.map((column) => cell(column, row))));
  document.querySelector("#table tbody").replaceChildren(...lines);

  const [from, to, total] = [first + 1, first + shown.length, count].map((it) => it.toLocaleString("en"));
  byId("shown").textContent = count ? `${from} to ${to} of ${total}` : "No rows";
  byId("pages").textContent = pages.toLocaleString("en");
  Object.assign(byId("page"), { value: state.page + 1, max: pages });
  byId("previous").disabled = state.page === 0;
  byId("next").disabled = state.page === pages - 1;
}

for (const column of columns) {
  const button = element("button", "", column.unit ? `${column.title} (${column.unit})` : column.title);
  button.onclick = () => sortBy(column);
  column.header = element("th", column.kind, button);
  document.querySelector("#table thead tr").append(column.header);
}
for (const it of filters) {
  it.menu = element("select", "", ...[it, ...it.options].map(({ title }) => new Option(title)));
  Object.assign(it.menu, { ariaLabel: it.title, onchange: filter });
  byId("menus").append(it.menu);
}
byId("search").oninput = filter;
byId("more").hidden = !columns.some((column) => column.optional);
byId("more").onchange = () => showPage(state.page);
byId("previous").onclick = () => showPage(state.page - 1);
byId("next").onclick = () => showPage(state.page + 1);
byId("page").onchange = () => showPage((Math.trunc(byId("page").value) || 1) - 1);
filter();
