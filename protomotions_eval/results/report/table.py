"""The data of a page's long table, in the compact form that `table.js` reads."""

import base64
from collections import defaultdict
from typing import Any, Literal

import numpy as np

MAX_ROWS = 250_000

Kind = Literal["name", "text", "verdict", "video", "repeat", "number", "seconds", "rate", "timeline"]


class Table:
    """Columns go as base64 of their bytes. Texts go once each, in order, so that the page sorts them by number.

    Args:
        rows: The indices of the rows that are shown, in their first order.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows
        self._columns: list[dict[str, Any]] = []
        self._filters: list[dict[str, Any]] = []

    def add(self, title: str, kind: Kind, values: np.ndarray, *, unit: str = "", optional: bool = False) -> int:
        """Returns the column's index. An optional one is hidden until the reader asks for all."""
        column: dict[str, Any] = {"title": title, "kind": kind, "unit": unit, "optional": optional}
        values = values[self._rows]
        if values.dtype.kind == "U":
            labels, values = np.unique(values, return_inverse=True)
            column["labels"] = labels.tolist()
        stored = np.dtype(np.float32) if values.dtype.kind == "f" else np.min_scalar_type(int(values.max(initial=0)))
        with np.errstate(over="ignore"):
            data = values.astype(stored.newbyteorder("<")).tobytes()
        self._columns.append(column | {"type": stored.name, "data": base64.b64encode(data).decode()})
        return len(self._columns) - 1

    def choose_by(self, column: int, everything: str) -> None:
        """Adds a menu of a text column's values, if there is a choice."""
        labels = self._columns[column]["labels"]
        if len(labels) > 1:
            options = [{"title": label, "column": column, "in": [code]} for code, label in enumerate(labels) if label]
            self.add_menu(everything, options)

    def choose_by_word(self, column: int, everything: str, some: str, none: str) -> None:
        """Adds a menu for a text column whose cells list several words. A row is found under each of its words.

        Args:
            some, none: The titles of the options that keep the rows with any word, and with no word.
        """
        codes: dict[str, list[int]] = defaultdict(list)
        for code, label in enumerate(self._columns[column]["labels"]):
            for title in (*label.split(), some if label else none):
                codes[title].append(code)
        titles = [title for title in (some, none) if title in codes] + sorted(codes.keys() - {some, none})
        self.add_menu(everything, [{"title": title, "column": column, "in": codes[title]} for title in titles])

    def add_menu(self, everything: str, options: list[dict[str, Any]]) -> None:
        """Each option has a `title`, a `column` and one test of that column's number in a row.

        The number is `in` a list, strictly `between` two bounds, or `above` that of another column.
        """
        self._filters.append({"title": everything, "options": options})

    def content(self) -> dict[str, Any]:
        return {"rows": len(self._rows), "columns": self._columns, "filters": self._filters}
