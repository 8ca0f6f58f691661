// One target's table of kernels.
#include "entry_points.h"

namespace rlfuse::RLFUSE_TARGET {

extern const Kernels kernels = {
    logprobs_forward,
    logprobs_backward,
    count_kept,
    select_kept,
    sampled_dots,
    sparse_product,
    full_kl_forward,
    full_kl_backward,
    divergence_forward,
    divergence_backward,
    token_loss,
    group_advantages,
    gae,
    whiten,
    adpo_forward,
    adpo_backward,
    twin_td_loss,
};

}  // namespace rlfuse::RLFUSE_TARGET
