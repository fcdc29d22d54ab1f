"""Functions that the tests of the CSV reader share."""

from t2r.io.csv.reader import CsvFile
from t2r.io.csv.table import CsvTable


def write_file(directory, content, name="log.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def read_columns(path, names=None, encoding="utf-8"):
    file = CsvFile(path, encoding)
    table = CsvTable(file)
    return {
        name: table.get_column(file.resolver.require_key(name, "column"))
        for name in names or file.parser.columns
    }


def read_stream(path, column, max_lines=1000):
    """Returns the cells of `column` and the errors, both by line number, as batch jobs read."""
    file = CsvFile(path)
    cells, errors = {}, {}
    for block in file.read_blocks(max_lines):
        rows = file.parse_block(block, [column])
        cells |= zip(rows.line_numbers.tolist(), rows.cells[column].to_pylist(), strict=True)
        errors |= rows.errors
    return cells, errors
