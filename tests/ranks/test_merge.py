from mmweights.ranks import merge


def test_each_block_goes_to_one_rank_that_holds_it():
    sizes = [{0: 100, 1: 100, 2: 1}, {0: 100, 1: 100, 3: 1}]
    first, second = merge._assign([{n: (n, size) for n, size in own.items()} for own in sizes])
    assert sorted([*first, *second]) == [0, 1, 2, 3]
    assert (2 in first, 3 in second, len(first)) == (True, True, 2)
