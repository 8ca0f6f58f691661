// One step of generalized advantage estimation.
//
// A_t = delta_t + c_(t+1), where c is what a step hands to the live step before it: gamma lam A_t,
// plus the bootstrap gamma v_t unless `next_values` supplies it. A masked step hands c on as it is.
#pragma once

#include "math/base.h"

namespace rlfuse::RLFUSE_TARGET {

struct GaeStep {
  double delta, bootstrap;
  bool cut;

  RLFUSE_INLINE GaeStep(const Gae& a, float reward, float value, float next_value, bool terminated,
                        bool truncated)
      : delta(double(reward) - value + (terminated ? 0 : a.gamma * next_value)),
        bootstrap(a.next_values.dtype == DType::none ? a.gamma * value : 0),
        cut(terminated || truncated) {}
};

// c_t = bias + gain c_(t+1). A zero gain stops even a NaN.
struct Affine {
  double gain = 1, bias = 0;

  RLFUSE_INLINE double operator()(double c) const { return gain == 0 ? bias : bias + gain * c; }
};

RLFUSE_INLINE Affine handed_back(const Gae& a, const GaeStep& step) {
  return {step.cut ? 0 : a.gamma * a.lam, step.bootstrap + a.gamma * a.lam * step.delta};
}

}  // namespace rlfuse::RLFUSE_TARGET
