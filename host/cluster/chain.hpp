// All the stages of a job, as rank 0's engine sees them.
#pragma once

#include <deque>

#include "sequences.hpp"
#include "stage.hpp"

namespace backplane::cluster {

class Chain final : public Executor {
public:
    explicit Chain(Stage first) : first_(std::move(first)) {}

    // Lets the steps in flight end, and then the other ranks.
    ~Chain() override;

    Capacity capacity() const override;

    // Returns once the first stage has computed its part.
    void submit(uint32_t subgraph, const bp_step &step) override;
    void wait() override;

    void copy_page(uint32_t group, uint32_t from, uint32_t to) override {
        copies_.push_back({group, from, to});
    }
    std::vector<std::string> device_ids() const override { return first_.device_ids(); }
    std::string summary() const override { return first_.summary(); }

    // Of the first stage alone.
    void start_profile(Profile &profile) override { first_.pipeline().start_profile(profile); }

private:
    Stage first_;
    std::vector<PageCopy> copies_;               // that travel with the next step
    std::deque<std::vector<Receipt>> in_flight_; // the outputs of each step
};

} // namespace backplane::cluster
