// The handler for the norm of any order, of arrays that are computed in float.
#include <algorithm>
#include <cmath>

#include "handler.h"
#include "range.h"
#include "reduction.h"

namespace jaxnorms {
namespace {

// Gives each result of a slab a unit, and the sum of the powers of its terms in that unit.
struct PowerSums {
  const Reduction& reduction;
  double order;

  void Measure(const Slab& slab, double* sums, double* units) const {
    const int64_t size = slab.tile.size();
    if (order >= 8 || order != std::floor(order)) return FromLargest(slab, sums, units);

    // A few multiplications keep up with the memory, so these powers are first summed as they are.
    reduction.Sum(slab, {Term::kWholePower, nullptr, order}, sums);
    const Range range(Type::kF32);
    const auto outside = [&](double sum) { return range.Outside(sum); };
    double safe_sums[kMaxColumns];
    if (std::any_of(sums, sums + size, outside)) FromLargest(slab, safe_sums, units);
    for (int64_t i = 0; i < size; ++i) {
      if (outside(sums[i])) {
        sums[i] = safe_sums[i];
      } else {  // The root of a sum that is near 1 loses nothing to the rounding of its exponent.
        const int shift = std::ilogb(sums[i]) / int(order);
        units[i] = std::ldexp(1.0, shift), sums[i] = std::ldexp(sums[i], -shift * int(order));
      }
    }
  }

  // The slab is still in cache when it is read the second time.
  void FromLargest(const Slab& slab, double* sums, double* units) const {
    reduction.Sum(slab, {Term::kLargest}, units);
    for (int64_t i = 0; i < slab.tile.size(); ++i) {
      if (!std::isnormal(float(units[i]))) units[i] = 1;
    }
    reduction.Sum(slab, {Term::kPower, units, order}, sums);
  }

  // Adds one sum to another, in the larger unit. The unit of a sum of zeros means nothing.
  void Join(double& sum, double& unit, double more, double more_unit) const {
    if (more == 0) return;
    if (sum == 0 || more_unit > unit) std::swap(sum, more), std::swap(unit, more_unit);
    if (more != 0) sum += std::isfinite(more) ? more * std::pow(more_unit / unit, order) : more;
  }
};

// The results are each slice's unit, and the sum of (abs(x) / unit)^order.
void PowerSum(Pool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
              ffi::Dictionary attributes) {
  const Reduction reduction(args, Term::kPower, ViewOf(attributes));
  const PowerSums powers{reduction, Attribute<double>(attributes, "order")};
  Require(reduction.wide() == Type::kF32, "a buffer has the wrong dtype");
  Require(powers.order >= 1, "the order must be 1 or more");
  float* const out_units = Checked<float>(Result(rets, 0), reduction.results());
  float* const out_sums = Checked<float>(Result(rets, 1), reduction.results());
  reduction.RunPairs(
      pool,
      [&](const Slab& slab, double* sums, double* units) { powers.Measure(slab, sums, units); },
      [&](auto&... parts) { powers.Join(parts...); },
      [&](int64_t at, int64_t count, const double* sums, const double* units) {
        std::copy_n(units, count, out_units + at);
        std::copy_n(sums, count, out_sums + at);
      });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_power_sum, PowerSum, .RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxnorms
