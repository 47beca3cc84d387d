import itertools

from hypothesis import given
from hypothesis import strategies as st

from cutlass_gen.core.arena import Buffer, lay_out, lay_out_stretched

steps = st.integers(0, 5)
needs = st.lists(st.tuples(st.integers(0, 3000), st.sampled_from([1, 8, 16, 1024]), steps, steps), max_size=12)


@given(needs)
def test_live_buffers_are_aligned_and_never_overlap(drawn):
    buffers = [Buffer(str(i), size, alignment, *sorted(life)) for i, (size, alignment, *life) in enumerate(drawn)]
    arena = lay_out(*buffers)
    used = {buffer: range(arena.offsets[buffer.name], arena.offsets[buffer.name] + buffer.size) for buffer in buffers}
    assert all(span.start % buffer.alignment == 0 and span.stop <= arena.size for buffer, span in used.items())
    assert arena.size <= sum(buffer.size + buffer.alignment for buffer in buffers)
    for step, (one, other) in itertools.product(range(6), itertools.combinations(buffers, 2)):
        if one.first <= step <= one.last and other.first <= step <= other.last:
            assert set(used[one]).isdisjoint(used[other])


def test_buffers_that_never_meet_share_space():
    assert lay_out(Buffer("early", 100, 4, last=0), Buffer("late", 80, 4, first=1)).size == 100


@given(needs, needs, st.integers(1, 50))
def test_stretched_buffers_stay_aligned_and_apart(fixed, per_item, items):
    front, back = (
        [Buffer(str(i), size, alignment) for i, (size, alignment, *_) in enumerate(own)] for own in (fixed, per_item)
    )
    arena = lay_out_stretched(front, back)
    spans = [(arena.fixed.offsets[b.name], b.size, b.alignment) for b in front]
    spans += [(arena.fixed.size + arena.per_item.offsets[b.name] * items, b.size * items, b.alignment) for b in back]
    assert all(start % alignment == 0 and start + size <= arena.size_for(items) for start, size, alignment in spans)
    filled = sorted(span for span in spans if span[1])
    assert all(start + size <= following for (start, size, _), (following, _, _) in itertools.pairwise(filled))
