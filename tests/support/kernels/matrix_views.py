"""Matrices with odd strides."""

# Each gives a matrix of so many rows and columns, from a function that makes a dense tensor.
VIEWS = {
    "padded": lambda make, rows, columns: make(rows, columns + 16)[:, 8:-8],
    "every_other": lambda make, rows, columns: make(2 * rows, 3 * columns)[::2, ::3],
    "column_major": lambda make, rows, columns: make(columns, rows).T,
    "one_row": lambda make, rows, columns: make(1, columns).expand(rows, columns),
    "one_column": lambda make, rows, columns: make(rows, 1).expand(rows, columns),
    "one_element": lambda make, rows, columns: make(1, 1).expand(rows, columns),
    "overlapping": lambda make, rows, columns: make(8 * rows + columns).as_strided((rows, columns), (8, 1)),
}
