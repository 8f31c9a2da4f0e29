"""What the daemon keeps for one client."""

import socket

from ckptd.daemon.session import Session


def test_notices_are_kept_only_until_they_have_been_seen_and_keep_their_places():
    def texts(seen):
        return [notice.text for notice in session.notices_after(seen)]

    with socket.socket(socket.AF_UNIX) as connection:
        session = Session(connection, 1, 1, "run", 0)
        for seen in range(100):
            session.notify(str(seen), error=False)
            assert texts(seen) == texts(seen) == [str(seen)]  # the first answer may be lost
        assert texts(100) == session.notices == []
        for text in "99", "new", "new", "newer":
            session.notify(text, error=False)
        assert texts(98) == ["", "", "new", "newer"]
        assert texts(101) == ["newer"]
        assert texts(10_000) == [] and texts(101) == [""]  # or a wrong count could ask for gigabytes of blanks
