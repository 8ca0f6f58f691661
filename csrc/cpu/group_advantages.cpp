// Each reward against its group's.
#include "cpu/threads.h"
#include "entry_points.h"
#include "math/groups.h"

namespace rlfuse::RLFUSE_TARGET {

void group_advantages(const GroupAdvantages& a, const Launch& launch) {
  parallel_for(a.groups.count, a.groups.offsets[a.groups.count], launch,
               [&](int64_t group) { one_group_advantages(a, group, Solo{}); });
}

}  // namespace rlfuse::RLFUSE_TARGET
