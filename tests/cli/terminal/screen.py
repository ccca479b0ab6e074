"""A terminal emulator's screen, with its scrollback."""

import pyte


class Screen(pyte.Screen):
    """pyte has no faint text, so it is recorded as blinking."""

    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self.scrollback = []
        self.feed = pyte.ByteStream(self).feed

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self._cells(0))
        super().index()

    def select_graphic_rendition(self, *codes, **private):
        super().select_graphic_rendition(*(5 if code == 2 else code for code in codes), **private)

    def _cells(self, row):
        return [self.buffer[row][column] for column in range(self.columns)]

    def cells(self):
        return [*self.scrollback, *map(self._cells, range(self.lines))]

    def rows(self):
        """The text of the scrollback and the screen."""
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.cells()).rstrip().split("\n")

    def style(self, text):
        """The styles that all of the last `text` on the screen has."""
        for row in reversed(self.cells()):
            if (start := "".join(cell.data or "\0" for cell in row).find(text)) >= 0:
                return set.intersection(*map(_styles, row[start : start + len(text)]))
        raise AssertionError(f"{text!r} is not among {self.rows()}")


def _styles(cell):
    switches = {"bold": cell.bold, "italic": cell.italics, "underline": cell.underscore, "dim": cell.blink}
    return {cell.fg, *filter(switches.get, switches)} - {"default"}
