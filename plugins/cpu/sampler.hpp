// BP_OP_SAMPLE, which runs apart from the other phases, once the host has given its options.
#pragma once

#include <span>
#include <vector>

#include "phase.hpp"

namespace backplane::cpu {

class RowSampler;

class Sampler {
public:
    Sampler(Session &session, uint32_t width);
    ~Sampler();

    // The results depend neither on the number of threads nor on the other rows.
    void run(const Matrix &logits, std::span<const bp_sampling> rows, const Matrix &results);

private:
    Session &session_;
    std::vector<RowSampler> samplers_; // one for each worker
};

} // namespace backplane::cpu
