"use strict";
const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const { groups, picks, images, column } = JSON.parse(byId("content").textContent);
const knownNames = [...byId("names").options].map((option) => option.value);
const redraws = []; // each shows one edit again

// Every edit has a key of its own, so that two tabs never undo each other's.
const unkept = new Map();
const tickKey = (group, position) => `${group.key} ${position}`;
const pickKey = (position) => `${location.pathname} ${images[position].file}`;

function edit(key) {
  try {
    return unkept.get(key) ?? localStorage.getItem(key) ?? "";
  } catch {
    return "";
  }
}

function setEdit(key, value) {
  try {
    localStorage.setItem(key, value);
    unkept.delete(key);
  } catch {
    unkept.set(key, value);
  }
  update();
}

// `learn` refuses names that differ only in case, spaces or a final stop, so the first spelling serves for all.
const tidy = (name) => name.normalize("NFC").replace(/[\s\p{Cc}]+/gu, " ").trim();
const letters = (name) =>
  name
    .normalize("NFKC")
    .toUpperCase()
    .toLowerCase()
    .replace(/[ \p{Cf}\p{Default_Ignorable_Code_Point}\u2800]/gu, "")
    .replace(/(?<=[^.,;])[.,;]+$/, "")
    .replace(/^(\d+)\.0$/, "$1");

function rows() {
  const spellings = new Map(knownNames.map((name) => [letters(name), name]));
  const labelled = new Map();
  const add = (position, typed, origin) => {
    const name = tidy(typed);
    if (!letters(name)) return;
    if (!spellings.has(letters(name))) spellings.set(letters(name), name);
    const { file } = images[position];
    labelled.set(file, [file, knownNames.includes(name) ? name : spellings.get(letters(name)), origin]);
  };
  for (const group of groups) {
    const name = edit(group.key);
    for (const position of name ? group.images : []) if (!edit(tickKey(group, position))) add(position, name, group.title);
  }
  for (const position of picks) add(position, edit(pickKey(position)), "Picked");
  return [...labelled.values()];
}

// A spreadsheet would run a cell that starts like a formula. `learn` takes the apostrophe off again.
const cell = (text) => `"${text.replace(/(^|;)(?=[ "']*[-=+@])/g, "$1'").replaceAll('"', '""')}"`;

function download() {
  const lines = [`file,label,${column}`, ...rows().map((row) => row.map(cell).join(","))];
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
}

function update() {
  const labels = rows().map(([, label]) => label);
  const warning = unkept.size ? " This browser does not keep your edits, so download them before you leave." : "";
  byId("status").value = `${labels.length} image(s) in ${new Set(labels).size} class(es).${warning}`;
  byId("download").disabled = !labels.length;
}

function drawn(template, position) {
  const { file, picture, copies } = images[position];
  const element = copyOf(template);
  element.title = file;
  element.querySelector("img").src = picture;
  element.querySelector("b").textContent = copies ? `×${copies + 1}` : "";
  element.querySelector("input").ariaLabel = file.split(/[\\/]/).pop();
  return element;
}

function bindName(field, key) {
  redraws.push(() => (field.value = edit(key)));
  field.oninput = () => setEdit(key, field.value);
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    const fields = [...document.querySelectorAll("input[type=text]"), byId("download")];
    fields[fields.indexOf(field) + (event.shiftKey ? -1 : 1)]?.focus();
  };
}

// A group's images are one stop for the Tab key, however many they are.
function moveAmong(grid, event) {
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (!step) return;
  event.preventDefault();
  const boxes = [...grid.querySelectorAll("input")];
  boxes[Math.max(0, Math.min(boxes.length - 1, boxes.indexOf(event.target) + step))].focus();
}

function drawnGroup(group) {
  const { title, nearest, images: positions } = group;
  const section = copyOf("group");
  const [field, grid] = section.querySelectorAll("input, .images");
  section.querySelector("h3").textContent = grid.ariaLabel = title;
  section.querySelector("small").textContent = `${positions.length} images${nearest ? `, nearest to ${nearest}` : ""}`;
  field.ariaLabel = `Class name of ${title}`;
  bindName(field, group.key);
  for (const position of positions) {
    const box = grid.appendChild(drawn("member", position)).querySelector("input");
    redraws.push(() => (box.checked = !edit(tickKey(group, position))));
    box.onchange = () => setEdit(tickKey(group, position), box.checked ? "" : "unticked");
  }
  grid.querySelector("input").tabIndex = 0;
  grid.onkeydown = (event) => moveAmong(grid, event);
  grid.addEventListener("focusin", ({ target }) => {
    grid.querySelector("[tabindex='0']").tabIndex = -1;
    target.tabIndex = 0;
  });
  return section;
}

function redraw() {
  redraws.forEach((one) => one());
  update();
}

byId("groups").append(...groups.map(drawnGroup));
for (const position of picks) {
  bindName(byId("picks").appendChild(drawn("pick", position)).querySelector("input"), pickKey(position));
}
byId("download").onclick = download;
addEventListener("storage", redraw);
redraw();
