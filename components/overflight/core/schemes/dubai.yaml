# These are the colours in the masks. The set's own classes.json lists others.
name: dubai
classes:
  - {name: building, colour: "#3C1098", kind: building}
  - {name: land, colour: "#8429F6"}
  - {name: road, colour: "#6EC1E4", kind: road}
  - {name: vegetation, colour: "#FEDD3A"}
  - {name: water, colour: "#E2A929", kind: water}
ignore: ["#9B9B9B", "#000000"]
