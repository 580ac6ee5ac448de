// What the kernels that use a latent cache share.
#pragma once

#include "../latent_arguments.hpp"
#include "cache.cuh"

namespace backplane::cuda {

// The rows of the sequence that a token belongs to.
class LatentRows {
public:
    BP_DEVICE LatentRows(const StepArrays &step, const LatentCache &cache, uint32_t token)
        : cache_(cache), pages_(page_table_of(step, cache.page_table, step.sequences[token])) {}

    BP_DEVICE uint16_t *at(uint32_t position) const {
        return cache_.pages +
               (size_t{pages_[position / kPage]} * kPage + position % kPage) * cache_.width;
    }

private:
    const LatentCache &cache_;
    const uint32_t *pages_;
};

} // namespace backplane::cuda
