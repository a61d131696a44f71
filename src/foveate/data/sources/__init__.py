"""A `Source` for each form of input data. `factory.open_source` selects one."""
