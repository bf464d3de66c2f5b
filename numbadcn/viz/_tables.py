"""Shows rows of text as a table, in a terminal and in Jupyter."""

import html


class Table:
    def _cells(self) -> list[list[str]]:
        """Return the table's heading, and then its rows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{'td' if number else 'th'}>{html.escape(cell)}</{'td' if number else 'th'}>" for cell in row)
            for number, row in enumerate(self._cells())
        )
        return f'<table class="tex2jax_ignore mathjax_ignore"><tr>{"</tr><tr>".join(rows)}</tr></table>'
