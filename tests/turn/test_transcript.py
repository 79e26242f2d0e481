from hypothesis import given
from hypothesis import strategies as st

from gateway.turn.transcript import BLANKS, words_in

# The last four share bytes with the wide blanks.
TEXT = st.text(BLANKS + "aàÀ。一")


@given(TEXT)
def test_only_line_breaks_and_the_blanks_at_either_end_do_not_count(text):
    assert words_in(text).decode() == text.strip(BLANKS).replace("\n", "").replace("\r", "")
