// An implicit GEMM's addressing: which pixel of the input a row of A is at each of the filter's taps.
// A matmul has images of one pixel.

struct Point { int z, y, x; };

// Where the filter's corner is for one output pixel.
struct Origin {
  Point corner;
  int image;

  // It may lie outside the image.
  INLINE i64 pixel(const Params& p) const {
    return (((i64)image * p.input_z + corner.z) * p.input_y + corner.y) * p.input_x + corner.x;
  }
};

INLINE Origin origin_of(const Params& p, u32 row) {
  const u32 line = row / p.output_x, plane = line / p.output_y, image = IS_3D ? plane / p.output_z : plane;
  const int z = plane - image * p.output_z, y = line - plane * p.output_y, x = row - line * p.output_x;
  return {{IS_3D ? z * p.stride_z - p.padding_z : 0, y * p.stride_y - p.padding_y, x * p.stride_x - p.padding_x},
          (int)image};
}

// A tap, as its distance from the filter's corner.
struct Tap {
  Point at = {0, 0, 0};
  int number = 0;

  static INLINE Tap numbered(const Params& p, u32 number) {
    const int line = number / p.taps_x, z = IS_3D ? line / p.taps_y : 0;
    const int y = line - z * p.taps_y, x = number - line * p.taps_x;
    return {{z * p.dilation_z, y * p.dilation_y, x * p.dilation_x}, (int)number};
  }

  INLINE void advance(const Params& p) {
    number++;
    if ((at.x += p.dilation_x) < p.taps_x * p.dilation_x) return;
    at.x = 0;
    if ((at.y += p.dilation_y) < p.taps_y * p.dilation_y || !IS_3D) return;
    at.y = 0;
    at.z += p.dilation_z;
  }

  INLINE int pixels(const Params& p) const { return (at.z * p.input_y + at.y) * p.input_x + at.x; }

  INLINE bool is_inside(const Params& p, Point corner) const {
    return ((u32)(corner.x + at.x) < (u32)p.input_x) & ((u32)(corner.y + at.y) < (u32)p.input_y) &
           (!IS_3D || (u32)(corner.z + at.z) < (u32)p.input_z);
  }
};
