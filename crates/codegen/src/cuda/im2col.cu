// An implicit GEMM's addressing: which pixel of the input a row of A is at each of the filter's taps.
// A matmul has images of one pixel.

struct Point { int z, y, x; };

struct Origin {
  Point corner;
  i64 pixel;  // may lie outside the image
};

INLINE Origin origin_of(const Params& p, int row) {
  const int line = row / p.output_x, plane = line / p.output_y, image = plane / p.output_z;
  const Point corner = {(plane - image * p.output_z) * p.stride_z - p.padding_z,
                        (line - plane * p.output_y) * p.stride_y - p.padding_y,
                        (row - line * p.output_x) * p.stride_x - p.padding_x};
  return {corner, (((i64)image * p.input_z + corner.z) * p.input_y + corner.y) * p.input_x + corner.x};
}

// A tap, as its distance from the filter's corner.
struct Tap {
  Point at = {0, 0, 0};
  int number = 0;

  INLINE void advance(const Params& p) {
    number++;
    if ((at.x += p.dilation_x) < p.taps_x * p.dilation_x) return;
    at.x = 0;
    if ((at.y += p.dilation_y) < p.taps_y * p.dilation_y) return;
    at.y = 0;
    at.z += p.dilation_z;
  }

  INLINE int pixels(const Params& p) const { return (at.z * p.input_y + at.y) * p.input_x + at.x; }

  INLINE bool is_inside(const Params& p, Point corner) const {
    return ((u32)(corner.x + at.x) < (u32)p.input_x) & ((u32)(corner.y + at.y) < (u32)p.input_y) &
           (!IS_3D || (u32)(corner.z + at.z) < (u32)p.input_z);
  }
};
