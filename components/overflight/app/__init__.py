"""The browser app: a loopback server over the functions that `map` calls."""
