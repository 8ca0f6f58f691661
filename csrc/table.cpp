// One target's table of kernels.
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {

extern const Kernels kernels = {
    logprobs_forward,
    logprobs_backward,
    full_kl_forward,
    full_kl_backward,
    token_loss,
    group_advantages,
    gae,
    adpo_forward,
    adpo_backward,
    twin_td_loss,
};

}  // namespace rlfuse::RLFUSE_TARGET
