// The printed briefing: a numbered map on the first page, and its list on the second.
const BRIEFING_WIDTH = 760, BRIEFING_HEIGHT = 700, BRIEFING_MARGIN = 34, BADGE_RADIUS = 9, METRES_PER_DEGREE = 111320;
// The number of entries that fit on the second page in each layout of its list.
const LIST_CAPACITIES = { table: 20, columns: 48, compact: 128 }, MAX_BRIEFING_NOTES = 4, MIN_NUMBERED_ROAD_M = 15;

// Return the scale of the map in SVG units per metre, and a function from [latitude, longitude] to [x, y].
function createBriefingProjection() {
  const [west, south, east, north] = situation.bounds, longitudeFactor = Math.cos(((south + north) * Math.PI) / 360);
  const scale = Math.min((BRIEFING_WIDTH - 2 * BRIEFING_MARGIN) / ((east - west) * longitudeFactor), (BRIEFING_HEIGHT - 2 * BRIEFING_MARGIN) / (north - south));
  const projectPoint = ([latitude, longitude]) => [
    BRIEFING_WIDTH / 2 + (alignLongitude(longitude) - (west + east) / 2) * longitudeFactor * scale,
    BRIEFING_HEIGHT / 2 - (latitude - (south + north) / 2) * scale,
  ];
  return { unitsPerMetre: scale / METRES_PER_DEGREE, projectPoint };
}

const isOnBriefingMap = ([x, y], margin = BADGE_RADIUS + 2) => x > margin && x < BRIEFING_WIDTH - margin && y > margin && y < BRIEFING_HEIGHT - margin;
const measureDistance = (first, second) => Math.hypot(first[0] - second[0], first[1] - second[1]);
const formatPath = (rings) => rings.map((points) => `M${points.map((point) => point.map((value) => value.toFixed(1)))}`).join("");
const getBadgeColours = (feature) => (["flooded", "not seen"].includes(getStyleName(feature)) ? [getColour(feature), "white"] : [getColour(feature), "black"]);

// The images are loaded ahead, since printing does not wait for them.
function renderBriefingBasemaps() {
  const { projectPoint } = createBriefingProjection();
  setChildren("#briefing-basemaps", situation.basemaps.map(({ url, bounds: [west, south, east, north] }) => {
    const [[x, y], [right, bottom]] = [projectPoint([north, west]), projectPoint([south, east])];
    return createSvgElement("image", { href: url, x, y, width: right - x, height: bottom - y, preserveAspectRatio: "none" });
  }));
}

function drawShapes(projectPoint) {
  return listStyledShapes().map(([shape, style]) => createSvgElement("path", {
    d: formatPath(decodeRings(shape.rings).map((ring) => ring.map(projectPoint))),
    stroke: style.color,
    "stroke-width": 0.7 * style.weight,
    "stroke-dasharray": style.dashArray ?? "none",
    fill: style.fillColor ?? "none",
    "fill-opacity": style.fillOpacity ?? 0,
  }));
}

function drawGrid(projectPoint) {
  return situation.grid.lines.flatMap(({ axis, label, ends }) => {
    const [start, end] = ends.map(projectPoint), isVertical = axis === "easting", crossAxis = isVertical ? 1 : 0, offset = isVertical ? BRIEFING_HEIGHT - 6 : 14;
    const fraction = (offset - start[crossAxis]) / (end[crossAxis] - start[crossAxis]);
    const [x, y] = start.map((value, index) => value + fraction * (end[index] - value));
    const labels = isOnBriefingMap(isVertical ? [x, BRIEFING_MARGIN] : [BRIEFING_MARGIN, y]) ? [createSvgElement("text", { class: "grid-label", x, y }, label)] : [];
    return [createSvgElement("path", { class: "grid-line", d: formatPath([[start, end]]) }), ...labels];
  });
}

// Label the longest visible stretch of each street, and add the centres of the letters to `occupiedPoints`.
function drawStreetNames(projectPoint, occupiedPoints) {
  const stretches = situation.features.filter((feature) => isRoad(feature) && feature.name).map(({ name, rings }) => {
    const vertices = decodeRings(rings)[0].map(projectPoint);
    const points = vertices.slice(1).flatMap((end, index) => {
      const start = vertices[index], stepCount = Math.min(400, Math.ceil(measureDistance(start, end) / 4));
      return Array.from({ length: stepCount }, (_, step) => start.map((value, axis) => value + ((end[axis] - value) * step) / stepCount));
    });
    return { name, points: points.filter((point) => isOnBriefingMap(point, BRIEFING_MARGIN)) };
  });
  const labelsByName = new Map();
  for (const { name, points } of stretches.sort((first, second) => second.points.length - first.points.length)) {
    if (labelsByName.has(name) || points.length < 2) continue;
    const middle = points.length >> 1, [x, y] = points[middle], [before, after] = [points[Math.max(0, middle - 5)], points[Math.min(points.length - 1, middle + 5)]];
    const angle = Math.atan((after[1] - before[1]) / (after[0] - before[0] || 1e-9));
    const letterPoints = [...name].map((_, index) => 6.5 * (index - name.length / 2)).map((offset) => [x + offset * Math.cos(angle) + 9 * Math.sin(angle), y + offset * Math.sin(angle) - 9 * Math.cos(angle)]);
    if (letterPoints.some((point) => occupiedPoints.some((other) => measureDistance(point, other) < 12))) continue;
    occupiedPoints.push(...letterPoints);
    labelsByName.set(name, createSvgElement("text", { class: "street-name", y: -9, transform: `translate(${x} ${y}) rotate(${(angle * 180) / Math.PI})` }, name));
  }
  return [...labelsByName.values()];
}

// Return the first point on a spiral around `anchor` that is on the map and clear of `occupiedPoints`.
function findBadgePosition(anchor, occupiedPoints) {
  for (let step = 0; step < 4000; step++) {
    const radius = BADGE_RADIUS + 5 + 3 * Math.sqrt(step * 4), angle = 2.4 * step - 0.8;
    const point = [anchor[0] + radius * Math.cos(angle), anchor[1] + radius * Math.sin(angle)];
    if (isOnBriefingMap(point) && occupiedPoints.every((other) => measureDistance(point, other) > 2 * BADGE_RADIUS + 1)) return point;
  }
  return anchor;
}

// Draw a badge with a leader line for each of `entries`. The line of an entry beyond the map points towards it.
function drawBadges(entries, projectPoint, occupiedPoints) {
  const leaders = [], badges = [];
  for (const { label, position, colours: [fill, textColour] } of entries) {
    const anchor = projectPoint(getLatLng(position));
    const [x, y] = findBadgePosition([Math.min(Math.max(anchor[0], 0), BRIEFING_WIDTH), Math.min(Math.max(anchor[1], 0), BRIEFING_HEIGHT)], occupiedPoints);
    occupiedPoints.push([x, y]);
    const d = formatPath([[anchor, [x, y]]]);
    leaders.push(createSvgElement("path", { class: "leader-halo", d }), createSvgElement("path", { class: "leader", d }), createSvgElement("circle", { class: "anchor", cx: anchor[0], cy: anchor[1], r: 1.8 }));
    badges.push(createSvgElement("g", { class: "map-badge", transform: `translate(${x} ${y})` }, createSvgElement("circle", { r: BADGE_RADIUS + 1.3, fill: "white" }), createSvgElement("circle", { r: BADGE_RADIUS, fill }), createSvgElement("text", { fill: textColour }, label)));
  }
  return [...leaders, ...badges];
}

function drawScaleBar(unitsPerMetre) {
  const maxLength = 160 / unitsPerMetre, magnitude = 10 ** Math.floor(Math.log10(maxLength));
  const length = magnitude * [5, 2, 1].find((factor) => factor * magnitude <= maxLength), y = BRIEFING_HEIGHT - 24, d = `M36 ${y - 5}v5h${length * unitsPerMetre}v-5`;
  return [createSvgElement("path", { class: "leader-halo", d }), createSvgElement("path", { class: "leader", d }), createSvgElement("text", { class: "grid-label", x: 36 + (length * unitsPerMetre) / 2, y: y - 8 }, formatLength(length))];
}

function createBriefingItem({ label, colours: [background, color], name, text, position }, layout) {
  const badge = createElement("b", { className: "badge" }, label);
  Object.assign(badge.style, { background, color });
  const reference = layout === "table" ? joinTexts(position.mgrs, formatPosition(position)) : position.mgrs.split(" ").slice(-2).join(" ");
  const gridReference = createElement("span", { className: "grid-reference" }, reference);
  return createElement("li", {}, badge, createElement("strong", {}, createElement("bdi", {}, name)), gridReference, createElement("small", {}, text));
}

function listBriefingNotes(omittedFeatures) {
  const { messages = [], unsure_water_m2: unsureWaterArea } = situation.totals;
  const omittedCounts = new Map();
  for (const feature of omittedFeatures) {
    const label = isRoad(feature) ? `road stretches ${feature.state}` : `homes ${feature.state === "dry" ? `dry but ${isCutOff(feature) ? "cut off" : "of unknown access"}` : feature.state}`;
    omittedCounts.set(label, (omittedCounts.get(label) ?? 0) + 1);
  }
  return [
    omittedFeatures.length && `Not listed here, but in situation.html: ${[...omittedCounts].map(([label, count]) => `${formatInteger(count)} ${label}`).join("; ")}.`,
    unsureWaterArea >= 1 && `${formatArea(unsureWaterArea)} of water may be flood water or permanent. Check it against a map of lakes and rivers.`,
    ...messages.slice(0, MAX_BRIEFING_NOTES),
    messages.length > MAX_BRIEFING_NOTES && `situation.html has ${formatCount(messages.length - MAX_BRIEFING_NOTES, "more warning")}.`,
  ].filter(Boolean);
}

// On a crowded map, dry homes of unknown access and short unsure stretches get no number, so that the rest is legible.
const isMinorFinding = (feature) => (isRoad(feature) ? feature.state !== "flooded" && feature.length_m < MIN_NUMBERED_ROAD_M : feature.state === "dry" && !isCutOff(feature) && !needsReview(feature));

// The briefing ignores the search and the filter of the list.
function renderBriefing() {
  if (!situation) return;
  const { projectPoint, unitsPerMetre } = createBriefingProjection(), { grid } = situation;
  const candidates = sortByUrgency(situation.features.filter((feature) => feature.kind !== "water" && situation.hasFloodStates && needsAttention(feature)));
  const features = candidates.length > LIST_CAPACITIES.columns ? candidates.filter((feature) => !isMinorFinding(feature)) : candidates;
  const safePlaceEntries = situation.safePlaces.map((position, index) => ({ label: String.fromCharCode(65 + index), colours: [situation.colours["safe place"], "white"], name: position.name, text: "safe place", position })).slice(0, 26);
  const layout = Object.keys(LIST_CAPACITIES).find((name) => features.length + safePlaceEntries.length <= LIST_CAPACITIES[name]) ?? "compact";
  const featureCount = LIST_CAPACITIES[layout] - safePlaceEntries.length, isCompact = layout === "compact";
  const describeBriefly = (feature) => (isRoad(feature) ? `${formatLength(feature.length_m)} road ${feature.state}` : `${feature.state}${isCutOff(feature) ? ", cut off" : ""}`);
  const featureEntries = features.slice(0, featureCount).map((feature, index) => (
    { label: String(index + 1), colours: getBadgeColours(feature), name: isCompact ? feature.name ?? feature.id : getName(feature), text: (isCompact ? describeBriefly : describeFeature)(feature), position: feature }
  ));
  const numberedFeatures = new Set(features.slice(0, featureCount));
  const entries = [...featureEntries, ...safePlaceEntries], occupiedPoints = [[BRIEFING_WIDTH - 26, 22], [BRIEFING_WIDTH - 26, 42]];
  setChildren("#briefing-overlay", [...drawShapes(projectPoint), ...drawGrid(projectPoint), ...drawStreetNames(projectPoint, occupiedPoints), ...drawBadges(entries, projectPoint, occupiedPoints), ...drawScaleBar(unitsPerMetre)]);
  const printTime = new Date().toLocaleString("en-GB", { dateStyle: "long", timeStyle: "short" });
  for (const heading of getElements(".briefing-title")) heading.textContent = getElement("#title").textContent;
  getElement("#briefing-byline").textContent = joinTexts(situation.author && `Prepared by ${situation.author}`, `Issued ${printTime}`, situation.incident && situation.siteName);
  getElement("#briefing-imagery").textContent = [`${describeImagery()}.`, ...listNotices()].join(" ");
  getElement("#briefing-grid").textContent = grid.lines.length ? `MGRS grid ${grid.squares.join(", ")}, WGS84, with lines every ${formatLength(grid.spacing_m)}. References in the list are to 10 m.` : "";
  setChildren("#briefing-totals", createTotalItems(false));
  setChildren("#briefing-legend", createLegendItems());
  setChildren("#briefing-list", entries.map((entry) => createBriefingItem(entry, layout)));
  getElement("#briefing-list").className = layout;
  setChildren("#briefing-notes", [...(candidates.length || !situation.hasFloodStates ? [] : ["No home or road in the imagery needs attention."]), ...listBriefingNotes(candidates.filter((feature) => !numberedFeatures.has(feature)))].map((note) => createElement("li", {}, note)));
}

addEventListener("beforeprint", renderBriefing);
