// A scatter's updates, in the order of their subscripts if a sort came first. Ties keep their order either way, so
// the result is the same in every run, however often a row is named. The host defines IS_SORTED.

template <class P> INLINE int row_of(const P& p, int number) {
  const auto subscript = get(load<1>(p.subscripts + number), 0);
  if constexpr (IS_SORTED) return subscript;
  else return resolved(subscript, p.rows, p.fault, p.number);
}

template <class P> INLINE const Update* update_of(const P& p, int number) {
  if constexpr (IS_SORTED) return p.updates + get(load<1>(p.positions + number), 0) * p.length;
  else return p.updates + number * p.length;
}

// The updates from `first` up to `end`.
struct Span {
  int first, end;
};

// Narrows a span of sorted updates down to those of the rows from `first` up to `end`. Both ends are searched at once.
INLINE Span narrowed(const Params& p, Span all, int first, int end) {
  Span span = {all.first, all.first};
  for (int step = all.first < all.end ? 1u << 31 >> __clz(all.end - all.first) : 0; step > 0; step /= 2) {
    const int low = step <= all.end - span.first ? row_of(p, span.first + step - 1) : first;
    const int high = step <= all.end - span.end ? row_of(p, span.end + step - 1) : end;
    span = {low < first ? span.first + step : span.first, high < end ? span.end + step : span.end};
  }
  return span;
}
