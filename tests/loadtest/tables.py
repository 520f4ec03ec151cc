def rows_of(report):
    """The cells of a printed table, without its header."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line[:1] == "|"][2:]
