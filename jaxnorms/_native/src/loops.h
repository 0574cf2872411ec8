// The vector loops, as the handlers see them: one table of functions for each instruction set.
#pragma once

#include <cstdint>

namespace jaxnorms {

// Loops compute in double for kF64, and in float for the other floats. Only points can be bytes.
enum class Type { kF16, kBF16, kF32, kF64, kS8, kU8 };

// What is summed. These are those of `Term` in sums.py. The "sum" of kLargest is the
// largest abs(x), or NaN if one is. Only the loops have the last two, which are not for float64.
enum class Term : int64_t { kIdentity, kAbs, kSquare, kLargest, kProduct, kWholePower, kPower };

// The most sums that one call of `sum_columns` can take.
constexpr int64_t kMaxColumns = 4096;

// A matrix of terms: term(x), x * scale, abs(x - y), ((x - y) * scale)^2, with kProduct x * scale^2
// * y, with kWholePower abs(x)^order, or with kPower (abs(x) / scale)^order. Strides count
// elements.
struct Block {
  Type type;
  Term term;
  const void* x;
  const void* y;        // or null
  const double* scale;  // one for each sum, or null
  int64_t rows, columns, x_stride, y_stride;
  double order = 0;
};

// Loops read this many distant parts of an array at once. One stream keeps too few loads in flight
// to use the memory's bandwidth.
constexpr int kStreams = 4;

// An array to add as x * a * b.
struct Example {
  const void* x;
  double a, b;
};

// The gradients of the distances between some panels of points and up to kPullRows `others`. A
// term is weights[panel][i][j] times panels[panel][d][j] - others[i * stride + d], or with kAbs
// times the sign of that.
constexpr int64_t kPullRows = 64;
template <class T>
struct Pulling {
  Term term;
  bool finite;  // whether every difference is
  const T *panels, *others, *weights;
  int64_t count, depth, rows, stride;
  T* sums;        // has the layout of the panels, and the terms are added to it
  T* other_sums;  // null, or the terms are taken from other_sums[i * other_stride + d]
  int64_t other_stride;
};

// A panel holds `panel_width` points feature by feature, so that a vector spans several points. A
// distance is the sum of kSquare or kAbs of the differences, or the negative sum of kProduct.
template <class T>
struct DistanceLoops {
  int64_t panel_width;
  // out[i * out_stride + j] = the distance from x[i * x_stride] to point j of the panels, or with
  // `add`, +=. The depth is at most kDepthRun.
  void (*distances)(Term term, const T* x, int64_t rows, int64_t x_stride, const T* panels,
                    int64_t columns, int64_t depth, bool add, T* out, int64_t out_stride);
  // These two read a tile of distances that is one panel wide. Bit j of lanes[i] is set unless
  // tile[i][j] >= bounds[j], and the result is those bits for all the rows together.
  uint32_t (*below)(const T* tile, int64_t rows, const T* bounds, uint32_t* lanes);
  // Lowers least[j], which may be NaN, to tile[i][j], and then sets found[j] to first + i and
  // before[j] to what least[j] was.
  void (*least)(const T* tile, int64_t rows, int64_t first, T* least, T* before, int32_t* found);
  // Clears bit j of lanes[i] where panel_labels[j] == row_labels[i].
  void (*unlike)(const int64_t* panel_labels, const int64_t* row_labels, int64_t rows,
                 uint32_t* lanes);
  // These two round as `distances` does. out[j] is the distance from xs[j] to ys[j], for half a
  // panel of pairs.
  void (*pairs)(Term term, const T* const* xs, const T* const* ys, int64_t depth, T* out);
  // out[j] is the distance from x to box j of a panel, and bit j is set unless that is above bound.
  uint32_t (*boxes)(Term term, const T* x, const T* low, const T* high, int64_t depth, T bound,
                    T* out);
  void (*pull)(const Pulling<T>& pulling);
  // Takes the roots of sums of squares, and says so, unless one of them is out of range.
  bool (*roots)(T* sums, int64_t count);
  void (*widen)(Type type, const void* x, int64_t size, T* out);
};

// A screen takes points of this many features, so many at a time.
constexpr int64_t kLeastScreenDepth = 16, kMostScreenDepth = 4096, kScreenRows = 6;

// A centred point is `step` times its bytes, and `error` is at least the norm of what that misses.
// `size` is the norm of the rest, or for a point of a distance, its square less that of the error.
struct Rounded {
  float step, error, size;
};

// Rows to round. `room` holds kScreenRows of them, each with kScreenPadding more floats, and
// `bytes` may be overrun by as many words.
constexpr int64_t kScreenPadding = 32;
struct Rounding {
  Term term;
  bool are_queries;
  const float *rows, *centre;
  int64_t count, depth;
  float* room;
  uint32_t* bytes;
  Rounded* rounded;
};

// A panel of queries, with what `Rounded` holds for each, and a tile of points.
struct Screening {
  Term term;  // kSquare or kProduct
  int64_t depth;
  const uint32_t* panel;
  const float *steps, *errors, *norms, *bounds;
  const uint32_t* points;
  const Rounded* rounded;
  int64_t rows;  // the arrays of the tile are padded to a multiple of kScreenRows
};

// A row of bytes has four in each word. A panel of them is as wide as one of floats.
struct ScreenLoops {
  int64_t (*panel_size)(int64_t depth);  // in words
  void (*round_rows)(const Rounding& rounding);
  void (*pack_queries)(const uint32_t* rows, int64_t stride, int64_t count, int64_t depth,
                       uint32_t* panel);
  // As `below`, for lower bounds on the distances.
  uint32_t (*survivors)(const Screening& screening, uint32_t* lanes);
  float (*least_distance)(Term term, const float* x, const float* y, int64_t depth);
};

// A sum of squares is in range from kLow to kHigh. Otherwise its terms are multiplied or divided by
// kStep. norm.py explains them.
template <class T>
constexpr double kLow = sizeof(T) == 8 ? 0x1p-544 : 0x1p-68;
template <class T>
constexpr double kHigh = sizeof(T) == 8 ? 0x1p800 : 0x1p100;
template <class T>
constexpr double kStep = sizeof(T) == 8 ? 0x1p672 : 0x1p84;
template <class T>
constexpr T kRootStep = T(sizeof(T) == 8 ? 0x1p336 : 0x1p42);

// How many features are summed in registers at a time, which bounds the rounding error.
constexpr int64_t kDepthRun = 256;

// What `Moments` in statistics.py holds, for each row. Only a centred layer has the last two.
struct Moments {
  void *scale, *inverse, *pivot, *mean;
};

// A row is summed and then written. One that several threads share is cut into pieces, and a call
// then takes one step of one piece.
enum class Steps { kBoth, kSum, kWrite };

// Rows to normalise. All but x and out have the type that is computed in.
struct Forward {
  const void* x;
  int64_t rows, columns;
  double eps;
  const void *weights, *bias;  // a layer with no bias is not centred
  void* out;
  Moments moments;             // may be null; kWrite reads them
  Steps steps = Steps::kBoth;  // or kWrite
};

// Rows whose gradient is wanted. A layer has weights. A clip or a unit vector has none, but for
// each row two factors, and whether to `project` out its part along x.
struct Backward {
  const void *x, *dout;
  int64_t rows, columns;
  Moments moments;
  void *dx, *along;
  const void* weights;
  void *dweights, *dbias;  // added to
  const void *project, *a, *b;
  Steps steps;
  double* sums;  // kSum gives two sums, and kWrite takes what they came to for the whole row
};

// The sweeps of a normalisation in steps. channel_kernels.py has their formulas.
enum class Sweep { kMeasure, kNormalize, kSumGradient, kWriteGradient };
constexpr bool Sums(Sweep sweep) {
  return sweep == Sweep::kMeasure || sweep == Sweep::kSumGradient;
}

// The numbers that go with each channel, starting with its moments. A gradient has no bias.
enum Part {
  kScale,
  kInverse,
  kPivot,
  kMean,
  kWeight,
  kBias,
  kAlong = kBias,
  kCommon,
  kSlope,
  kShift,
  kParts
};

// In each row, each channel has a `run` of adjacent elements. They are computed in float.
struct Patch {
  const void *x, *dout;
  void* out;
  int64_t rows, channels, row_stride, channel_stride, run;
  const float* parts[kParts];
  double* sums[2];  // added to
};

struct Loops {
  // Both add to `sums`: one sum for each row of the block, or one for each column.
  void (*sum_rows)(const Block& block, double* sums);
  void (*sum_columns)(const Block& block, double* sums);
  void (*add_examples)(Type type, const Example* examples, int64_t count, int64_t size, void* sum);
  // out = the sum of the rows `picks` of the matrix x, each times its weight if there are any. The
  // weights and the sum have the type that is computed in.
  void (*sum_picked)(Type type, const void* x, int64_t columns, const int64_t* picks,
                     const void* weights, int64_t count, void* out);
  // out[i] = x[i] * a[i] * b[i] for each row i, rounded to `type`. The factors have the type that
  // is computed in. Where both are 1, the row keeps its bits.
  void (*scale)(Type type, const void* x, int64_t rows, int64_t columns, const void* a,
                const void* b, void* out);
  // out = values / (divisor * scales), or with no scales just the values, rounded to `type`.
  void (*store)(Type type, const double* values, const double* scales, int64_t size, double divisor,
                void* out);
  void (*narrow)(Type type, const float* values, int64_t size, void* out);  // to 16 bits
  void (*forward)(Type type, const Forward& rows);
  void (*backward)(Type type, const Backward& rows);
  void (*channels)(Type type, Sweep sweep, const Patch& patch);
  // Writes each of `size` numbers that many `times`, and then perhaps a vector too many.
  void (*repeat_each)(const float* numbers, int64_t size, int64_t times, float* out);
  DistanceLoops<float> f32;
  DistanceLoops<double> f64;
};

extern const Loops baseline_loops, avx2_loops, avx512_loops;
extern const ScreenLoops baseline_screen_loops, dotprod_screen_loops, avx2_screen_loops,
    avx512_screen_loops, avx512vnni_screen_loops;

// The tables of the instruction set in use.
const Loops& ActiveLoops();
const ScreenLoops& ActiveScreenLoops();

}  // namespace jaxnorms
