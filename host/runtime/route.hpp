// One way through a subgraph: its parts, compiled, and the buffers between them.
#pragma once

#include "partition.hpp"
#include "session.hpp"

namespace backplane {

class CacheForecast;
class ExpertCache;
class Profile;

class Route {
public:
    // `programs` runs parallel to `parts`. The cache stands in for those that it has.
    Route(const Graph &graph, std::span<const Part> parts, std::vector<Program> programs,
          ExpertCache &experts);

    // `step` has the whole subgraph's inputs and outputs. Only the last part runs on after the
    // call, so a token can name the previous choice only where there is just one.
    void submit(const bp_step &step, CacheForecast *forecast = nullptr);
    void sample(std::span<const bp_sampling> rows) { programs_.back().sample(rows); }
    void wait();

    // Tells `profile` of all later steps.
    void start_profile(Profile &profile);

private:
    // Returns false if the part has ended already, and needs no wait.
    bool submit_part(size_t index, const bp_step &step, CacheForecast *forecast = nullptr);
    void wait_for_part(size_t index);

    const Graph &graph_;
    std::span<const Part> parts_;
    std::vector<uint32_t> inputs_; // the values of the subgraph's ports, as are the outputs
    std::vector<uint32_t> outputs_;

    // Values that cross between parts share these, when they are not needed at the same time.
    std::vector<std::vector<float>> buffers_;
    std::vector<uint32_t> value_buffers_; // BP_NONE for a value that does not cross

    std::vector<Program> programs_;
    ExpertCache &experts_;
    Profile *profile_ = nullptr;
};

} // namespace backplane
