"""Whatever spends money or runs a tool does so inside a `Scope`, which knows no `Agent`."""
