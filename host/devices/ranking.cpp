#include "ranking.hpp"

#include <algorithm>
#include <cstdint>

namespace backplane {
namespace {

using Order = std::vector<Device *>;

void join_routes(const Order &order) {
    for (auto device = order.begin(); device != order.end(); ++device) {
        const auto better = std::find_if(order.begin(), device, [&](const Device *other) {
            return is_same_hardware(other->info, (*device)->info);
        });
        if (better != device) {
            (*device)->same_as = (*better)->same_as.empty() ? (*better)->id : (*better)->same_as;
        }
    }
}

// Returns whether there was any.
bool mark_as_default(const Order &order, uint32_t kinds, size_t at_most) {
    size_t marked = 0;
    for (Device *device : order) {
        if ((device->info.kind & kinds) && device->same_as.empty() && !device->is_hidden &&
            marked < at_most) {
            device->is_default = true;
            ++marked;
        }
    }
    return marked > 0;
}

} // namespace

void rank_devices(std::vector<Device> &devices) {
    Order order;
    for (Device &device : devices) {
        device.same_as.clear();
        device.is_default = false;
        order.push_back(&device);
    }
    std::ranges::stable_sort(order, {}, [](const Device *device) {
        return std::pair(device->preference, -int64_t{device->info.rank});
    });

    join_routes(order);
    if (!mark_as_default(order, BP_KIND_GPU | BP_KIND_ACCELERATOR, order.size()) &&
        !mark_as_default(order, BP_KIND_INTEGRATED, 1)) {
        mark_as_default(order, BP_KIND_CPU, 1);
    }
}

} // namespace backplane
