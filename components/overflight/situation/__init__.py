"""The situation of a survey: all inputs on one ground grid, with its buildings, roads and water as vector layers."""
