// A search's screen: points rounded to bytes, their products, and the pairs that those rule out.
// docs/search.md proves the bound. The build compiles this once for each instruction set, and names
// its table with JAXNORMS_LOOPS.
#include "loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

// A word holds four features of a point, one from each quarter of its row.
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
constexpr int64_t kWords = kLanes<float>;

// A panel has two vectors of queries. Each run of its words starts with the sums to begin from.
constexpr int64_t kRunWords = kDotsOfFour ? kMostScreenDepth / 4 : 32;

// Without an instruction that adds four products in 32 bits, each half of a word has a 16-bit sum.
// That may wrap around on the way, and is right at the end of a run if it fits. By Cauchy-Schwarz
// it does if each half's bytes have a norm of at most 181, of which rounding 64 of them takes 4.
constexpr float kHalfNorm = 176;
// AVX2 saturates the sum of two products, which 2 * 255 * 63 does not reach.
constexpr float kQueryLevels = kDotsOfFour ? 127 : 63, kPointLevels = 127;

// Below this, squares may be flushed to zero. Above the other, the bound's terms could overflow.
constexpr float kLeastError = 0x1p-45f, kMostSquare = 0x1p100f;

// A share that covers the rounding of any sum over the features, and of the few steps after it.
float Slack(int64_t depth) { return (depth + 32) * 0x1p-23f; }

int64_t WordsOf(int64_t depth) { return (depth + 3) / 4; }

int64_t PanelSize(int64_t depth) {
  return (WordsOf(depth) + (WordsOf(depth) + kRunWords - 1) / kRunWords) * 2 * kWords;
}

// Calls step(load, word) for each vector of the words [begin, end) of a padded row, where
// load(quarter) gives their features from that quarter.
template <class Step>
JAXNORMS_INLINE void EachVector(const float* row, int64_t words, int64_t begin, int64_t end,
                                Step step) {
  int64_t i = begin;
  const auto whole = [&](int quarter) { return Many::Load(row + quarter * words + i); };
  for (; i + kWords <= end; i += kWords) step(whole, i);
  const auto part = [&](int quarter) {
    return whole(quarter) - KeepLast<float>(whole(quarter), kWords - (end - i));
  };
  if (i < end) step(part, i);
}

// The finest step at which a centred row fits the bytes and the sums, or NaN if it is out of range.
JAXNORMS_INLINE float StepFor(const float* row, int64_t words, float levels) {
  Floats largest[2] = {};
  float half_squares = 0;
  for (int64_t run = 0; run < words; run += kRunWords) {
    Floats squares[4] = {};
    EachVector(row, words, run, Min(words, run + kRunWords), [&](auto load, int64_t) {
      for (int quarter = 0; quarter < 4; ++quarter) {
        const Floats v = load(quarter);
        largest[quarter / 2] = Larger::Of(largest[quarter / 2], Abs(v));
        squares[quarter] += v * v;
      }
    });
    for (int quarter = 0; quarter < 4; quarter += 2) {
      const float sum = AddLanes<float>(squares[quarter] + squares[quarter + 1]);
      half_squares = sum > half_squares ? sum : half_squares;
    }
  }
  const float top = AddLanes<float, Larger>(Larger::Of(largest[0], largest[1]));
  if (!(top * top < kMostSquare / kMostScreenDepth)) return __builtin_nanf("");
  const float by_norm = kDotsOfFour ? 0 : __builtin_sqrtf(half_squares) / kHalfNorm;
  const float by_top = top / levels;
  return (by_top > by_norm ? by_top : by_norm) + 0x1p-60f;
}

// Writes a centred row, and then zeros as far as a vector of its last quarter can reach.
JAXNORMS_INLINE void Centre(const float* row, const float* centre, int64_t depth, float* out) {
  Write(out + depth, Floats{});
  Write(out + depth + 4, Floats{});
  const auto step = [&](int64_t d) {
    Write(out + d, Many::Load(row + d) - Many::Load(centre + d));
  };
  for (int64_t d = 0; d + kWords < depth; d += kWords) step(d);
  step(depth - kWords);
}

// The norms of the bytes times `step`, and of what they miss.
struct Norms {
  float kept, missed;
};

JAXNORMS_INLINE Norms WriteBytes(const float* row, int64_t words, float step, uint32_t offsets,
                                 uint32_t* out) {
  const float inverse = 1 / step;
  Floats squares[2] = {}, errors[2] = {};
  EachVector(row, words, 0, words, [&](auto load, int64_t i) {
    Words bytes{};
    for (int quarter = 0; quarter < 4; ++quarter) {
      // Adding this rounds a small float to an integer, which then stands in the low bits.
      constexpr float kRound = 0x1.8p23f;
      const Floats v = load(quarter), shifted = v * inverse + kRound, whole = shifted - kRound;
      const Floats error = v - whole * step;
      squares[quarter / 2] += whole * whole;
      errors[quarter / 2] += error * error;
      bytes |= (BitCast<Words>(shifted) & 0xff) << 8 * quarter;
    }
    Write(out + i, bytes ^ offsets);
  });
  return {step * __builtin_sqrtf(AddLanes<float>(squares[0] + squares[1])),
          __builtin_sqrtf(AddLanes<float>(errors[0] + errors[1]))};
}

// Each stage takes several rows, since one row's next stage would have to wait for its last.
JAXNORMS_HOT void RoundRows(const Rounding& r) {
  const int64_t depth = r.depth, words = WordsOf(depth), stride = depth + kScreenPadding;
  const float slack = Slack(depth), levels = r.are_queries ? kQueryLevels : kPointLevels;
  for (int64_t first = 0; first < r.count; first += kScreenRows) {
    const int64_t count = Min(kScreenRows, r.count - first);
    Rounded* const rounded = r.rounded + first;
    for (int64_t i = 0; i < count; ++i) {
      Centre(r.rows + (first + i) * depth, r.centre, depth, r.room + i * stride);
    }
    for (int64_t i = 0; i < count; ++i) {
      rounded[i].step = StepFor(r.room + i * stride, words, levels);
    }
    for (int64_t i = 0; i < count; ++i) {
      const auto [norm, missed] =
          WriteBytes(r.room + i * stride, words, rounded[i].step, r.are_queries ? 0 : kPointOffsets,
                     r.bytes + (first + i) * words);
      const float error = missed + slack * (norm + 2 * missed) + kLeastError;
      const float size = norm * norm * (1 - slack) - error * error * (1 + slack);
      rounded[i].error = error;
      rounded[i].size = r.term == Term::kProduct || r.are_queries ? norm : size;
    }
  }
}

// Sets the sums that each run starts from, which cancel the offsets of the points' bytes.
void PackQueries(const uint32_t* rows, int64_t stride, int64_t count, int64_t depth,
                 uint32_t* panel) {
  const int64_t words = WordsOf(depth);
  for (int64_t run = 0; run < words; run += kRunWords) {
    uint32_t* const start = panel;
    ByteSums sums[2] = {};
    panel += 2 * kWords;
    for (int64_t i = run; i < Min(words, run + kRunWords); ++i, panel += 2 * kWords) {
      for (int64_t j = 0; j < 2 * kWords; ++j) panel[j] = j < count ? rows[j * stride + i] : 0;
      for (int k = 0; k < 2; ++k) {
        sums[k] = AddProducts(sums[k], Words{} + kPointOffsets, Read<Words>(panel + k * kWords));
      }
    }
    for (int k = 0; k < 2; ++k) Write(start + k * kWords, -sums[k]);
  }
}

// The products of kScreenRows points with a panel of queries.
JAXNORMS_INLINE void Multiply(const uint32_t* points, int64_t words, const uint32_t* panel,
                              Vector<int32_t> (&products)[kScreenRows][2]) {
  for (int64_t run = 0; run == 0 || (!kDotsOfFour && run < words); run += kRunWords) {
    ByteSums sums[kScreenRows][2];
#pragma GCC unroll 8
    for (int i = 0; i < kScreenRows; ++i) {
      for (int k = 0; k < 2; ++k) sums[i][k] = Read<ByteSums>(panel + k * kWords);
    }
    panel += 2 * kWords;
    const int64_t end = Min(words, run + kRunWords);
    for (int64_t w = run; w < end; ++w, panel += 2 * kWords) {
      const Words queries[2] = {Read<Words>(panel), Read<Words>(panel + kWords)};
#pragma GCC unroll 8
      for (int i = 0; i < kScreenRows; ++i) {
        const Words point = Words{} + points[i * words + w];
        for (int k = 0; k < 2; ++k) sums[i][k] = AddProducts(sums[i][k], point, queries[k]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kScreenRows; ++i) {
      for (int k = 0; k < 2; ++k) {
        products[i][k] = run ? products[i][k] + Totals(sums[i][k]) : Totals(sums[i][k]);
      }
    }
  }
}

// A pair is ruled out if base + by_size * size - by_error * error > by_product * step * product,
// where size, error and step are the point's. Anything that is NaN lets it through.
struct Terms {
  Floats base, by_size, by_error, by_product;
};

JAXNORMS_INLINE Terms TermsOf(const Screening& s, int64_t first) {
  const Floats step = Many::Load(s.steps + first), error = Many::Load(s.errors + first);
  const Floats norm = Many::Load(s.norms + first), bound = Many::Load(s.bounds + first);
  const float slack = Slack(s.depth);
  if (s.term == Term::kProduct) {
    return {-bound - slack * Abs(bound), -error * (1 + slack), (norm + error) * (1 + slack), step};
  }
  const Floats reach = (Sqrt(bound) + error) * (1 + slack);
  return {norm * norm * (1 - slack) - reach * reach, Floats{} + 1, 2 * reach, 2 * step};
}

JAXNORMS_HOT uint32_t Survivors(const Screening& s, uint32_t* lanes) {
  const Terms terms[2] = {TermsOf(s, 0), TermsOf(s, kWords)};
  const int64_t words = WordsOf(s.depth);
  uint32_t any = 0;
  for (int64_t first = 0; first < s.rows; first += kScreenRows) {
    Vector<int32_t> products[kScreenRows][2];
    Multiply(s.points + first * words, words, s.panel, products);
#pragma GCC unroll 8
    for (int i = 0; i < kScreenRows; ++i) {
      const Rounded& point = s.rounded[first + i];
      uint32_t bits = 0;
      for (int k = 0; k < 2; ++k) {
        const Terms& t = terms[k];
        const Floats product = __builtin_convertvector(products[i][k], Floats);
        const Floats apart = t.base + t.by_size * point.size - t.by_error * point.error;
        bits |= LanesBelow(apart, t.by_product * point.step * product) << k * kWords;
      }
      any |= lanes[first + i] = bits;
    }
  }
  return any;
}

// A quick sum, in any order, less what it and the exact one may be off by.
template <Term kTerm>
JAXNORMS_HOT float LeastDistance(const float* x, const float* y, int64_t depth) {
  Floats sums[2] = {}, sizes[2] = {};
  const auto add = [&](int k, Floats a, Floats b) {
    sums[k] += kTerm == Term::kSquare ? (a - b) * (a - b) : -a * b;
    if constexpr (kTerm == Term::kProduct) sizes[k] += Abs(a * b);
  };
  int64_t d = 0;
  for (; d + 2 * kWords <= depth; d += 2 * kWords) {
    for (int k = 0; k < 2; ++k) {
      add(k, Many::Load(x + d + k * kWords), Many::Load(y + d + k * kWords));
    }
  }
  for (; d < depth; d += kWords) {
    const int64_t count = Min(kWords, depth - d), at = d + count - kWords;
    add(0, KeepLast<float>(Many::Load(x + at), count), KeepLast<float>(Many::Load(y + at), count));
  }
  const float sum = AddLanes<float>(sums[0] + sums[1]);
  const float size = kTerm == Term::kSquare ? sum : AddLanes<float>(sizes[0] + sizes[1]);
  if (!(size < kMostSquare)) return __builtin_nanf("");
  return sum - Slack(depth) * size - kLeastError * kLeastError;
}

float AnyLeastDistance(Term term, const float* x, const float* y, int64_t depth) {
  if (term == Term::kProduct) return LeastDistance<Term::kProduct>(x, y, depth);
  return LeastDistance<Term::kSquare>(x, y, depth);
}

}  // namespace

const ScreenLoops JAXNORMS_LOOPS = {PanelSize, RoundRows, PackQueries, Survivors, AnyLeastDistance};

}  // namespace jaxnorms
