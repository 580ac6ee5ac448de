// The parts of a placed model, loaded and compiled, and the buffers between them.
#pragma once

#include <optional>

#include "placement.hpp"

namespace backplane {

class Pipeline {
public:
    // A part that its device refuses to compile goes to the CPU, which is the last device.
    Pipeline(Placement placement, std::span<const WeightSource> sources,
             std::span<const Device> devices, uint32_t threads);

    const Placement &placement() const { return placement_; }

    // `step` has the whole graph's outputs, and no inputs. Only the last part runs on after the
    // call, so a token can name the previous choice only where there is just one.
    void submit(const bp_step &step);
    void wait();

private:
    // What one device holds. The lists run parallel to the graph's tables.
    struct Residence {
        std::optional<Session> session;
        std::vector<std::optional<Weight>> weights;
        std::vector<std::optional<Cache>> caches;
    };

    Program load(const Part &part, std::span<const WeightSource> sources, const Device &device,
                 uint32_t threads);
    void assign_buffers();
    void submit_part(size_t index, const bp_step &step);

    Placement placement_;

    // Values that cross between parts share these, when they are not needed at the same time.
    std::vector<std::vector<float>> buffers_;
    std::vector<uint32_t> value_buffers_; // BP_NONE for a value that does not cross

    std::vector<Residence> residences_; // by device
    std::vector<Program> programs_;     // by part
};

} // namespace backplane
