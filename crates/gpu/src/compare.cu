// Sums up how a buffer differs from its reference. The host defines Element.

struct Totals {
  double error_squares, reference_squares, max_error, max_reference, not_finite;
};

struct Params {
  const Element *reference, *result;
  i64 count;
  Totals* totals;
};

// Doubles that are not negative have the order of their bits.
INLINE void raise(double* max, double value) { atomicMax((i64*)max, __double_as_longlong(value)); }

KERNEL(256, 1) {
  Totals own = {};
  for (i64 i = blockIdx.x * 256 + threadIdx.x; i < p.count; i += gridDim.x * 256) {
    const double wanted = get(load<1>(p.reference + i), 0), got = get(load<1>(p.result + i), 0);
    if (!isfinite(wanted)) continue;
    const double error = isfinite(got) ? fabs(got - wanted) : 0;
    own.not_finite += !isfinite(got);
    own.error_squares += error * error;
    own.reference_squares += wanted * wanted;
    own.max_error = fmax(own.max_error, error);
    own.max_reference = fmax(own.max_reference, fabs(wanted));
  }
  atomicAdd(&p.totals->error_squares, own.error_squares);
  atomicAdd(&p.totals->reference_squares, own.reference_squares);
  atomicAdd(&p.totals->not_finite, own.not_finite);
  raise(&p.totals->max_error, own.max_error);
  raise(&p.totals->max_reference, own.max_reference);
}
