// Sums up how a buffer differs from its reference. The host defines Element.

struct Totals {
  double error_squares, reference_squares, greatest_error, greatest_reference, unlike;
};

struct Params {
  const Element *reference, *result;
  i64 count;
  Totals* totals;
};

// Doubles that are not negative have the order of their bits.
INLINE void raise(double* greatest, double value) { atomicMax((i64*)greatest, __double_as_longlong(value)); }

KERNEL(256, 1) {
  Totals own = {};
  for (i64 i = blockIdx.x * 256 + threadIdx.x; i < p.count; i += gridDim.x * 256) {
    const double wanted = get(load<1>(p.reference + i), 0), got = get(load<1>(p.result + i), 0);
    if (!isfinite(wanted)) continue;
    const double error = isfinite(got) ? fabs(got - wanted) : 0;
    own.unlike += !isfinite(got);
    own.error_squares += error * error;
    own.reference_squares += wanted * wanted;
    own.greatest_error = fmax(own.greatest_error, error);
    own.greatest_reference = fmax(own.greatest_reference, fabs(wanted));
  }
  atomicAdd(&p.totals->error_squares, own.error_squares);
  atomicAdd(&p.totals->reference_squares, own.reference_squares);
  atomicAdd(&p.totals->unlike, own.unlike);
  raise(&p.totals->greatest_error, own.greatest_error);
  raise(&p.totals->greatest_reference, own.greatest_reference);
}
