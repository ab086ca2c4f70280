name: bdci
classes:
  - {name: building, colour: "#D7301F", kind: building}
  - {name: farmland, colour: "#F2D16B"}
  - {name: forest, colour: "#1B7837"}
  - {name: water, colour: "#2B7BD6", kind: water}
  - {name: road, colour: "#E838E0", kind: road}
  - {name: grass, colour: "#A6DB6E"}
  - {name: other, colour: "#A58D7B"}
