// The long table, from the data that page.py wrote. Only one page of rows is ever in the document, and texts enter it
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
const repeats = columns.find((column) => column.kind === "repeat");
const searchable = names.labels.map((name) => name.toLowerCase());
const state = { sorted: null, descending: false, order: allRows(), kept: [], page: 0, filteredColumns: [] };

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
  name: (name) => [element("span", "wrapped", name)],
  text: (text) => [text],
  verdict: (verdict) => [element("span", `pill ${verdict}`, verdict)],
  video(urls, row) {
    if (urls) return urls.split(" ").map((href) => Object.assign(element("a", "", "play"), { href }));
    if (!byId("command")) return [];
    return [Object.assign(element("button", "", "replay"), { onclick: () => showCommand(row) })];
  },
  repeat: (value) => [value.toLocaleString("en")],
  number: (value) => [Number.isNaN(value) ? "" : Math.abs(value) >= 1000 ? value.toFixed(0) : value.toPrecision(3)],
  seconds: (value) => [value.toFixed(2)],
  rate: (share) => [withShare(element("span", "heat", percent(share)), share)],
  timeline(share, row) {
    const meter = element("span", `meter ${valueAt(verdicts, row)}`, withShare(element("span", ""), share));
    return [Object.assign(meter, { title: percent(share) })];
  },
};

// Shows the shell command that films a row's episode, and selects it for copying.
function showCommand(row) {
  const name = valueAt(names, row), repeat = repeats ? `--repeat ${valueAt(repeats, row)}` : "";
  const quoted = /^[\w./+-]+$/.test(name) ? name : `'${name.replaceAll("'", "'\\''")}'`;
  const words = name.startsWith("-") ? [repeat, "--", ".", quoted] : [".", quoted, repeat];
  byId("command").textContent = ["protomotions-eval replay", ...words].filter(Boolean).join(" ");
  byId("command").scrollIntoView({ block: "nearest" });
  getSelection().selectAllChildren(byId("command"));
}

function sortBy(column, descending) {
  Object.assign(state, { sorted: column, descending });
  const { values } = column, sign = state.descending ? -1 : 1, missing = (row) => Number.isNaN(values[row]);
  // Empty cells go last either way.
  state.order = allRows().sort((a, b) => missing(a) - missing(b) || sign * (values[a] - values[b]) || a - b);
}

function filter(page = 0) {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matches = searchable.map((name) => words.every((word) => name.includes(word)));
  const chosen = filters.map(({ menu, options }) => options[menu.selectedIndex - 1]).filter(Boolean);
  const passes = (option, row) => {
    const value = columns[option.column].values[row];
    if (option.between) return value > option.between[0] && value < option.between[1];
    return option.in ? option.in.includes(value) : value > columns[option.above].values[row];
  };
  state.kept = state.order.filter((row) => matches[names.values[row]] && chosen.every((it) => passes(it, row)));
  state.filteredColumns = chosen.map((option) => columns[option.column]);
  showPage(page);
}

function showPage(wanted) {
  const count = state.kept.length, pages = Math.max(Math.ceil(count / PAGE_ROWS), 1);
  state.page = Math.min(Math.max(wanted, 0), pages - 1);
  const first = state.page * PAGE_ROWS, shown = [...state.kept.subarray(first, first + PAGE_ROWS)];
  const everything = byId("more").control.checked;
  for (const column of columns) {
    column.header.hidden = column.optional && !everything && !state.filteredColumns.includes(column);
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
  saveView();
}

// The view is kept in the page's entry of the browser's history, so that Back and a reload return to the same rows.
// Menus and columns are saved by their titles, because the page may have been written again with others in between.
// The controls have autocomplete off, or the browser would restore their values later without filtering the rows.
function saveView() {
  const view = {
    search: byId("search").value,
    menus: Object.fromEntries(filters.map(({ title, menu }) => [title, menu.value])),
    everything: byId("more").control.checked,
    sorted: state.sorted?.header.textContent,
    descending: state.descending,
    page: state.page,
  };
  history.replaceState(view, "");
}

function restoreView(view) {
  byId("search").value = view.search ?? "";
  byId("more").control.checked = view.everything;
  for (const { title, menu } of filters) {
    menu.selectedIndex = Math.max([...menu.options].findIndex((option) => option.value === view.menus?.[title]), 0);
  }
  const sorted = columns.find((column) => column.header.textContent === view.sorted);
  if (sorted) sortBy(sorted, view.descending);
  filter(view.page);
}

for (const column of columns) {
  const button = element("button", "wrapped", column.unit ? `${column.title} (${column.unit})` : column.title);
  button.onclick = () => {
    sortBy(column, state.sorted === column && !state.descending);
    filter();
  };
  column.header = element("th", column.kind, button);
  document.querySelector("#table thead tr").append(column.header);
}
for (const it of filters) {
  it.menu = element("select", "", ...[it, ...it.options].map(({ title }) => new Option(title)));
  Object.assign(it.menu, { ariaLabel: it.title, autocomplete: "off", onchange: () => filter() });
  byId("menus").append(it.menu);
}
// The repeat's column stays in view too, just after the name's.
const noteWidth = () => byId("table").style.setProperty("--name-width", `${names.header.offsetWidth}px`);
new ResizeObserver(noteWidth).observe(names.header);
byId("search").oninput = () => filter();
byId("more").hidden = !columns.some((column) => column.optional);
byId("more").onchange = () => showPage(state.page);
byId("previous").onclick = () => showPage(state.page - 1);
byId("next").onclick = () => showPage(state.page + 1);
byId("page").onchange = () => showPage((Math.trunc(byId("page").value) || 1) - 1);
restoreView(history.state ?? {});
