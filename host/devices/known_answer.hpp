// Runs a small matmul whose answer is known, since some drivers run kernels and return nonsense.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "graph.hpp"
#include "session.hpp"

namespace backplane {

// Holds one matmul with its data. It must outlive what is loaded from it.
class KnownMatmul {
public:
    // `max_step_tokens` is the device's, and may be 0.
    KnownMatmul(bp_type type, uint32_t max_step_tokens);

    // Returns one for the first float type, and one for the first quantized type, that are
    // supported.
    static std::vector<KnownMatmul> supported_by(const Device &device);

    const Graph &graph() const { return graph_; }
    uint32_t max_tokens() const { return graph_.limits.max_tokens; }
    WeightSource source() const;
    Weight load(const Session &session) const { return {session, graph_.weights[0], source()}; }
    Program compile(const Session &session, const Weight &weight) const;

    // Holds a step and the room for its result. It must outlive the step.
    struct Question {
        Question(const KnownMatmul &matmul, uint32_t token_count);
        Question(const Question &) = delete;
        Question &operator=(const Question &) = delete;

        std::vector<uint32_t> zeros;
        std::vector<uint32_t> positions;
        std::vector<float> answer;
        const float *input;
        float *output;
        bp_step step;
    };

    // Throws std::runtime_error if the answer is wrong.
    void judge(const Question &question) const;

    // Submits, waits and judges.
    void ask(Program &program, uint32_t token_count) const;

private:
    bp_type type() const { return graph_.weights[0].type; }

    Graph graph_;
    std::vector<std::byte> blocks_;
    std::vector<float> inputs_; // [max_tokens][columns]
};

// Returns what went wrong, if anything. A device that supports no such matmul cannot fail.
std::optional<std::string> known_answer_failure(const Device &device);

} // namespace backplane
