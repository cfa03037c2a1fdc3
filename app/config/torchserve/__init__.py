"""TorchServe's flags, config.properties, `TS_*` variables and snapshots, as readers for `Settings`."""
