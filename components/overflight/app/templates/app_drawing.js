// Drawing corrections on the map, with a pointer or with the keyboard.
const TOOLS = [
  { review: "water", label: "Water", type: "Polygon", colour: "#1E78E6", help: "Click round the flood water." },
  { review: "dry ground", label: "Dry ground", type: "Polygon", colour: "#D9C79A", help: "Click round the ground that is dry." },
  { review: "closed", label: "Road closure", type: "LineString", colour: "#D7191C", help: "Draw a line across the road, or along it." },
  { review: "building", label: "Missed building", type: "Polygon", colour: "#F4F4F0", help: "Click the corners of the building." },
  { review: "safe place", label: "Safe place", type: "Point", colour: "#0B7A3E", help: "Click the safe place." },
];
const MIN_VERTEX_COUNTS = { Point: 1, LineString: 2, Polygon: 3 }, SNAP_DISTANCE_PX = 8;
const [sketchLayers, drawingLayers] = [1, 2].map(() => L.layerGroup().addTo(map));
let activeTool, vertices = [];

const findTool = (review) => TOOLS.find((tool) => tool.review === review);
const createGeoJsonLayer = (feature, style) => L.geoJSON(feature, { ...NOT_INTERACTIVE, style, coordsToLatLng: ([longitude, latitude]) => L.latLng(getLatLng({ latitude, longitude })), pointToLayer: (_, point) => L.circleMarker(point, NOT_INTERACTIVE) });

// Activate `tool`, or stop drawing if it is undefined.
function selectTool(tool) {
  activeTool = tool;
  vertices = [];
  for (const button of getElements("#tools button")) button.ariaPressed = String(button.value === tool?.review);
  getElement("#drawing").hidden = !tool;
  getElement("#crosshair").hidden = true;
  getElement("#map").classList.toggle("drawing", Boolean(tool));
  renderSketch();
  if (!tool) return void setTimeout(() => activeTool || map.doubleClickZoom.enable(), 500);
  map.doubleClickZoom.disable();
  showStatus("");
  if (selectedKey) closeDetail();
  getElement("#drawing-help").textContent = `${tool.help} Keys: arrows move, Space adds a point, Enter finishes.`;
  getElement("#finish-drawing").hidden = tool.type === "Point";
  getElement("#map").focus();
}

function renderSketch(pointerPosition) {
  sketchLayers.clearLayers();
  if (!activeTool) return;
  const style = { ...NOT_INTERACTIVE, color: SELECTION_COLOUR, fillColor: activeTool.colour, fillOpacity: 0.4, weight: 2 };
  if (vertices.length) (activeTool.type === "Polygon" ? L.polygon : L.polyline)([...vertices, pointerPosition].filter(Boolean), style).addTo(sketchLayers);
  for (const vertex of vertices) L.circleMarker(vertex, { ...style, radius: 4, fillColor: "white", fillOpacity: 1 }).addTo(sketchLayers);
  getElement("#finish-drawing").disabled = vertices.length < MIN_VERTEX_COUNTS[activeTool.type];
}

// Add the vertex `position`. A position on the last vertex, or on the first one of a polygon, finishes the drawing.
function addVertex(position) {
  const isNear = (vertex) => vertex && map.latLngToContainerPoint(vertex).distanceTo(map.latLngToContainerPoint(position)) < SNAP_DISTANCE_PX;
  if (isNear(vertices.at(-1)) || (activeTool.type === "Polygon" && isNear(vertices[0]))) return finishDrawing();
  vertices.push(position);
  renderSketch();
  if (activeTool.type === "Point") finishDrawing();
}

function finishDrawing() {
  const { type, review, label } = activeTool, points = vertices.map(({ lng, lat }) => [lng, lat]);
  if (points.length < MIN_VERTEX_COUNTS[type]) return;
  const coordinates = { Point: points[0], LineString: points, Polygon: [[...points, points[0]]] }[type];
  selectTool();
  storeEdit({ type: "Feature", properties: { review, reviewed_at: new Date().toISOString() }, geometry: { type, coordinates } }, `${label} is drawn`);
}

function renderDrawings() {
  drawingLayers.clearLayers();
  const drawings = situation.isReadOnly ? [] : situation.edits.filter(({ properties }) => findTool(properties.review) && properties.review !== "safe place");
  for (const drawing of drawings) {
    createGeoJsonLayer(drawing, { color: "#111", weight: 4, fill: false }).addTo(drawingLayers);
    createGeoJsonLayer(drawing, { color: "white", weight: 2, dashArray: "5 5", fill: false }).addTo(drawingLayers);
  }
  for (const button of getElements("#tools button")) button.disabled = Boolean(situation.isReadOnly) || !situation.hasFloodStates;
}

getElement("#tools").append(...TOOLS.map((tool) => {
  const onclick = () => selectTool(tool === activeTool ? undefined : tool);
  return createElement("button", { value: tool.review, ariaPressed: "false", onclick }, createSwatch(tool.colour, { Point: "round", LineString: "road" }[tool.type]), tool.label);
}));
map.on("click", ({ latlng }) => activeTool && addVertex(latlng));
map.on("mousemove", ({ latlng }) => activeTool && renderSketch(latlng));
getElement("#finish-drawing").onclick = finishDrawing;
getElement("#cancel-drawing").onclick = () => selectTool();
addEventListener("keydown", (event) => {
  if (!activeTool) return;
  if (event.key === "Escape") return selectTool();
  if (event.target !== getElement("#map")) return;
  getElement("#crosshair").hidden = false;
  const action = { " ": () => addVertex(map.getCenter()), Enter: finishDrawing, Backspace: () => renderSketch(void vertices.pop()) }[event.key];
  if (action) event.preventDefault();
  action?.();
}, { capture: true });
