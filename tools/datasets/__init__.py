"""`folio-rl data` and `folio-rl record`: summarising a dataset, and making one."""
