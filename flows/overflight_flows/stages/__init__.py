"""One module per DVC stage, whose `run` function `runner` looks up by name. Each imports only what it needs."""
