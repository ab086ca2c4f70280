// The photo gallery.
const { rows, unmappedRows, isFloodModel, countColumns, classes } = JSON.parse(getElement("#data").textContent);
const PAGE_SIZE = 48, METRES_PER_DEGREE = 111320;
const ROAD_LABELS = { "flooded,non flooded": "partly flooded", "non flooded": "dry", "no road": "none seen" };
const formatColumnName = (name) => name.replaceAll("_", " ");
const formatPercent = (fraction) => `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.1 ? 1 : 0)}%`;
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;

const SORT_OPTIONS = [
  ...(isFloodModel ? [["flood_score", "flood score"]] : []),
  ["image", "file name"],
  ...countColumns.map((name) => [name, formatColumnName(name)]),
  ["confidence", "confidence"],
  ...classes.map(({ name }) => [`share_${name}`, `share of ${name}`]),
];
const FILTERS = {
  all: () => true,
  ...(isFloodModel && {
    flooded: (row) => row.flooded,
    "surely not flooded": (row) => row.flooded === false && !row.unsure,
    "with flooded buildings": (row) => row.buildings_flooded > 0,
    "with flooded road": (row) => row.road_condition?.startsWith("flooded"),
  }),
  unsure: (row) => row.unsure,
  ...(unmappedRows.length && { "not mapped": (row) => row.status !== "ok" }),
};
setChildren("#sort", SORT_OPTIONS.map(([value, label]) => createElement("option", { value }, label)));
setChildren("#filter", Object.keys(FILTERS).map((name) => createElement("option", {}, name)));

const getImageUrls = (row) => ["previews", "overlays"].map((directory) => `${directory}/${row.file}.jpg`);
const getVerdict = (row) => (row.flooded ? "flooded" : row.unsure ? "no flood found" : "not flooded");
const sortClassFractions = (row) => classes.map(({ name }) => [name, row[`share_${name}`]]).sort((first, second) => second[1] - first[1]);
const formatClassFraction = ([name, fraction]) => `${name} ${formatPercent(fraction)}`;

function listFacts(row) {
  const describeColumn = (column, label, formatValue) => (row[column] == null ? [] : [`${formatValue(row[column])} ${label}`]);
  const wetClasses = classes.filter(({ name }) => /water|flooded$/.test(name) && !/non.flooded/.test(name) && row[`area_m2_${name}`]);
  const totalArea = sumValues(classes.map(({ name }) => row[`area_m2_${name}`]));
  return [
    ...countColumns.filter((name) => row[name]).map((name) => `${formatColumnName(name)}: ${row.counts_approximate ? "about " : ""}${row[name]}`),
    ...(row.road_condition ? [`road: ${ROAD_LABELS[row.road_condition] ?? row.road_condition}`] : []),
    ...(totalArea ? [`${formatArea(totalArea)} in all`] : []),
    ...describeColumn("road_flooded_m", "of road flooded", formatLength),
    ...describeColumn("road_unsure_m", "of road unsure", formatLength),
    ...describeColumn("road_dry_m", "of road dry", formatLength),
    ...describeColumn("road_m", "of road", formatLength),
    ...describeColumn("flood_water_m2", "of flood water", formatArea),
    ...wetClasses.map(({ name }) => `${name}: ${formatArea(row[`area_m2_${name}`])}`),
    `confidence ${formatPercent(row.confidence)}`,
  ];
}

let filteredRows = [], pageIndex = 0, selectedRow, zoom = 1;
const frames = [...getElement("#comparison").children];

// Show the preview of `row`, and replace it with the original photo once that has loaded.
function showPhoto(row) {
  const [previewUrl, overlayUrl] = getImageUrls(row), link = getElement("#photo-link");
  frames[0].firstChild.src = previewUrl;
  frames[1].firstChild.src = overlayUrl;
  link.hidden = true;
  getElement("#preview-note").hidden = Boolean(row.photoUrl || row.mosaic);
  if (!row.photoUrl) return;
  // The app serves this page from its `files/` path, and the original photos from `photo`.
  const photoUrl = location.protocol === "file:" ? row.photoUrl : `../photo?${new URLSearchParams({ image: row.image })}`;
  const onload = () => {
    if (row !== selectedRow) return;
    frames[0].firstChild.src = photoUrl;
    Object.assign(link, { hidden: false, href: photoUrl });
  };
  createElement("img", { onload, onerror: () => row === selectedRow && (getElement("#preview-note").hidden = false), src: photoUrl });
}

function openDetail(row) {
  selectedRow = row;
  getElement("#selected-name").textContent = row.image;
  getElement("#mask-link").href = row.mask;
  showPhoto(row);
  const lines = [
    isFloodModel && `Verdict: ${getVerdict(row)}, with a flood score of ${row.flood_score.toFixed(2)}.`,
    row.unsure && `It is unsure because ${row.unsure_reason || "it is unlike the imagery that the model learned from"}.`,
    ...listFacts(row).map(capitaliseText),
    `Cover: ${sortClassFractions(row).filter(([, fraction]) => fraction >= 0.001).map(formatClassFraction).join(", ")}.`,
    "latitude" in row ? `Position: ${formatPosition(row)}` : "It has no position.",
    row.not_placed_reason && `It is left out of the totals because ${row.not_placed_reason}.`,
  ];
  setChildren("#values", lines.filter(Boolean).map((line) => createElement("li", {}, line)));
  getElement("#previous-image").disabled = !findAdjacentRow(-1);
  getElement("#next-image").disabled = !findAdjacentRow(1);
  multiplyZoom(0);
  if (!getElement("#detail").open) getElement("#detail").showModal();
}

function findAdjacentRow(offset) {
  const mappedRows = filteredRows.filter((row) => row.status === "ok");
  return mappedRows[mappedRows.indexOf(selectedRow) + offset];
}

function multiplyZoom(factor) {
  const [frame] = frames;
  const centre = [(frame.scrollLeft + frame.clientWidth / 2) / frame.scrollWidth, (frame.scrollTop + frame.clientHeight / 2) / frame.scrollHeight];
  zoom = Math.min(8, Math.max(1, zoom * factor));
  getElement("#comparison").style.setProperty("--zoom", zoom);
  frame.scrollTo(centre[0] * frame.scrollWidth - frame.clientWidth / 2, centre[1] * frame.scrollHeight - frame.clientHeight / 2);
}

function createCard(row) {
  const createTag = (className, text) => createElement("span", { className: `tag ${className}` }, text);
  const createBody = (tags, facts) => createElement("div", {}, createElement("div", { className: "name" }, row.image), ...tags, createElement("div", { className: "facts" }, facts));
  if (row.status !== "ok") return createElement("article", { className: "card failure" }, createBody([createTag("failed", row.status === "failed" ? "not mapped" : "skipped")], row.reason));
  const tags = [isFloodModel && createTag(row.flooded ? "flooded" : "", getVerdict(row)), row.unsure && createTag("unsure", "unsure"), row.mosaic && createTag("", "mosaic")];
  const coverTexts = isFloodModel ? [] : sortClassFractions(row).slice(0, 3).map(formatClassFraction);
  const images = getImageUrls(row).map((src) => createElement("img", { src, alt: "" }));
  const button = createElement("button", { className: "thumbnail", ariaLabel: `Enlarge ${row.image}`, onclick: () => openDetail(row) }, ...images);
  return createElement("article", { className: "card" }, button, createBody(tags, joinTexts(...coverTexts, ...listFacts(row))));
}

const locatedRows = rows.filter((row) => "latitude" in row);
getElement("#plot").toggleAttribute("hidden", !locatedRows.length);
if (locatedRows.length < rows.length) getElement("#unlocated").textContent = `${formatInteger(rows.length - locatedRows.length)} of ${formatCount(rows.length, "image")} have no position.`;
getElement("#positions").hidden = !rows.length;

function plotPositions() {
  if (!locatedRows.length) return;
  const [origin] = locatedRows;
  const getEasting = (row) => (((row.longitude - origin.longitude + 540) % 360) - 180) * METRES_PER_DEGREE * Math.cos((origin.latitude * Math.PI) / 180);
  const getNorthing = (row) => (row.latitude - origin.latitude) * METRES_PER_DEGREE;
  const computeRange = (getValue) => locatedRows.map(getValue).reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [0, 0]);
  const [[west, east], [south, north]] = [computeRange(getEasting), computeRange(getNorthing)];
  const extent = Math.max(east - west, north - south, 50), scale = 220 / extent, barLength = 10 ** Math.floor(Math.log10(extent / 2));
  const markers = filteredRows.filter((row) => "latitude" in row).sort((first, second) => !!first.flooded - !!second.flooded).map((row) => {
    const [cx, cy] = [130 + scale * (getEasting(row) - (west + east) / 2), 122 - scale * (getNorthing(row) - (south + north) / 2)];
    const marker = createSvgElement("circle", { cx, cy, r: locatedRows.length > 300 ? 2.5 : 4.5, class: row.flooded ? "flooded" : row.unsure ? "unsure" : "" }, createSvgElement("title", {}, row.image));
    marker.onclick = () => openDetail(row);
    return marker;
  });
  const label = createSvgElement("text", { x: 15 + scale * barLength, y: 254 }, formatLength(barLength));
  setChildren("#plot", [...markers, createSvgElement("path", { d: `M10 251h${scale * barLength}` }), label]);
}

function showPage(index) {
  pageIndex = index;
  const start = index * PAGE_SIZE, visibleRows = filteredRows.slice(start, start + PAGE_SIZE);
  setChildren("#cards", visibleRows.map(createCard));
  getElement("#page-range").textContent = filteredRows.length ? `${start + 1} to ${start + visibleRows.length} of ${filteredRows.length}` : "No image matches";
  getElement("#previous").disabled = !index;
  getElement("#next").disabled = start + PAGE_SIZE >= filteredRows.length;
}

function filterRows() {
  const sortColumn = getElement("#sort").value, query = normaliseText(getElement("#search").value);
  const matchesRow = (row) => FILTERS[getElement("#filter").value](row) && normaliseText(row.image).includes(query);
  // The flood score saturates for clear floods, so the count of flooded buildings breaks ties.
  const getSortKey = (row) =>
    sortColumn === "flood_score" ? [Math.floor(100 * Math.min(row[sortColumn], 0.99)), row.buildings_flooded ?? 0, row[sortColumn]] : [sortColumn === "image" ? 0 : row[sortColumn]];
  const compareKeys = (first, second) => second.map((value, index) => value - first[index]).find(Boolean);
  filteredRows = rows.filter(matchesRow).sort((first, second) => compareKeys(getSortKey(first), getSortKey(second)) || compareNames(first.image, second.image));
  if (getElement("#reverse").checked) filteredRows.reverse();
  filteredRows.push(...unmappedRows.filter(matchesRow));
  showPage(0);
  plotPositions();
}

const updateOverlayOpacity = () => document.body.style.setProperty("--overlay", getElement("#overlay").value);
const openAdjacentRow = (offset) => findAdjacentRow(offset) && openDetail(findAdjacentRow(offset));
const DETAIL_ACTIONS = [
  ["#previous-image", "ArrowLeft", () => openAdjacentRow(-1)],
  ["#next-image", "ArrowRight", () => openAdjacentRow(1)],
  ["#zoom-out", "-", () => multiplyZoom(1 / 2)],
  ["#zoom-in", "+", () => multiplyZoom(2)],
];
for (const selector of ["#sort", "#reverse", "#filter", "#search"]) getElement(selector).oninput = filterRows;
for (const [selector, , action] of DETAIL_ACTIONS) getElement(selector).onclick = action;
for (const frame of frames) frame.onscroll = () => frames.find((other) => other !== frame).scrollTo(frame.scrollLeft, frame.scrollTop);
for (const link of getElements("[data-filter]")) link.onclick = () => ((getElement("#filter").value = link.dataset.filter), filterRows());
getElement("#overlay").oninput = updateOverlayOpacity;
getElement("#previous").onclick = () => (showPage(pageIndex - 1), scrollTo(0, 0));
getElement("#next").onclick = () => (showPage(pageIndex + 1), scrollTo(0, 0));
getElement("#close").onclick = () => getElement("#detail").close();
addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
  if (getElement("#detail").open && !(ctrlKey || metaKey || altKey)) DETAIL_ACTIONS.find(([, shortcut]) => shortcut === key)?.[2]();
});
addEventListener("beforeprint", () => setChildren("#cards", filteredRows.map(createCard)));
addEventListener("afterprint", () => showPage(pageIndex));
// After Back, the browser restores the controls only once this script has run.
addEventListener("pageshow", () => setTimeout(() => (filterRows(), updateOverlayOpacity())));
filterRows();
