// Each reward against its group's: a warp per group.
#include "cuda/teams.h"
#include "entry_points.h"
#include "math/groups.h"

namespace rlfuse::RLFUSE_TARGET {
namespace {

__global__ void advantage_groups(GroupAdvantages a) {
  if (warp_item() < a.groups.count) one_group_advantages(a, warp_item(), Warp{});
}

}  // namespace

void group_advantages(const GroupAdvantages& a, const Launch& launch) {
  run(advantage_groups, warp_grid(a.groups.count), kWarpsPerBlock * kWarp, launch, a);
}

}  // namespace rlfuse::RLFUSE_TARGET
