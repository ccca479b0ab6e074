import io
import re

from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.cli.terminal.escaping import EscapingStream
from tests.text.samples import quick


def shown(*pieces):
    screen = io.StringIO(newline="")
    stream = EscapingStream(screen)
    for piece in pieces:
        print(piece, end="", file=stream, flush=True)
    return screen.getvalue()


def test_control_codes_are_spelt_out_and_other_text_is_not():
    assert shown("\x1b]52;c;aGk=\x07\x9b2J\x7f\x08\x00") == r"\x1b]52;c;aGk=\x07\x9b2J\x7f\x08\x00"
    assert shown("é\t👩‍💻\xa0\\\n") == "é\t👩‍💻\xa0\\\n"
    assert shown("a\r", "", "\nb\r", "c\r\n") == "a\nb\\x0dc\n"


@quick
@given(st.lists(st.text(st.characters(max_codepoint=0xA0) | st.sampled_from("\r\n"))))
def test_no_control_code_gets_through_however_the_text_is_cut(pieces):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", shown(*pieces, "\n"))
    assert shown(*pieces, "\n") == shown("".join(pieces) + "\n")
