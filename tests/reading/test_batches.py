"""Arrays are laid end to end in batches, and no element is cut in two."""

from ckptd.reading import batches


def test_every_element_is_placed_once_and_only_a_huge_one_overfills_its_batch(monkeypatch):
    monkeypatch.setattr(batches, "BYTES", 16)
    arrays = [("a", 5, 4), ("empty", 0, 4), ("b", 3, 6), ("c", 1, 12), ("huge", 1, 40), ("d", 2, 1)]
    assert list(batches.pack(arrays)) == [
        [("a", 0, 4, 0)],
        [("a", 4, 5, 0), ("b", 0, 2, 4)],
        [("b", 2, 3, 0)],
        [("c", 0, 1, 0)],
        [("huge", 0, 1, 0)],
        [("d", 0, 2, 0)],
    ]
    assert not list(batches.pack([("empty", 0, 4)]))
