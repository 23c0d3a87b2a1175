"""Problems and sweeps from plain settings, as flags and TOML files give them."""
