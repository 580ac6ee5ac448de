// Defines what one case works with: a session on the device and the reference, which get the same
// weights, graphs and steps. A case builds a graph, compiles it and runs steps; any difference
// throws.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <stdexcept>
#include <vector>

#include "check_step.hpp"
#include "graph.hpp"
#include "judge.hpp"
#include "random_data.hpp"
#include "reference.hpp"
#include "session.hpp"

namespace backplane::check {

// The device declined a node.
class Unsupported : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

struct MatrixOptions {
    enum class Mapping { aligned, misaligned, none };

    Quants quants = Quants::random;
    Mapping mapping = Mapping::aligned;
    uint32_t hints = 0;
    uint32_t depth = 1;
    float gain = 1; // how much larger a matmul is than its input

    // Every row of a matrix of floats is zero before the first of these columns, and from the
    // second on.
    std::pair<uint32_t, uint32_t> filled = {0, UINT32_MAX};
};

struct Sequence {
    uint32_t length = 0;
    std::vector<uint32_t> pages;
    uint32_t state_page = BP_NONE;
    std::vector<uint32_t>
        history; // the pages of its state before the last token, the last two, ...
};

// Holds the next tokens of a sequence.
struct Chunk {
    Sequence *sequence;
    uint32_t token_count;
    bool wants_history = false;
};

class Trial {
public:
    static constexpr GraphLimits default_limits = {.max_tokens = 133,
                                                   .max_selected = 133,
                                                   .max_sequences = 33,
                                                   .max_pages = 40,
                                                   .page_table_count = 2};

    Trial(const Device &device, uint32_t thread_count, std::string_view seed);

    const Device &device() const { return session_.device(); }
    GraphBuilder &builder() { return builder_; }
    Random &random() { return random_; }

    WeightId matrix(bp_type type, uint32_t columns, uint32_t rows, MatrixOptions options = {});
    WeightId vector(const std::vector<float> &elements);
    WeightId gain(uint32_t length) { return vector(random_.normal(length, 1, 0.2F)); }
    WeightId bias(uint32_t length) { return vector(random_.normal(length, 0, 0.5F)); }
    WeightId frequencies(uint32_t pair_count);

    // Gives the caches so many pages, of which sequences get only those listed, or all. Call it
    // before the first cache is made.
    void use_pages(uint32_t count, std::vector<uint32_t> usable = {});
    CacheId cache(uint32_t head_count, uint32_t head_size, uint32_t page_table = 0,
                  bp_type type = BP_TYPE_F16);
    CacheId latent_cache(uint32_t size, uint32_t page_table = 0);
    CacheId state(uint32_t head_count, uint32_t head_size); // in the last page table

    // Makes a program of the nodes, inputs and outputs added since the last, and returns its
    // number. Steps go to that program, until `use` names another.
    //
    // A node that the device declines makes the case unsupported or, among nodes that are all
    // outputs, can be dropped. Where it only routes for experts, the reference stands in for it, as
    // the CPU would in a model.
    enum class Declined { unsupported, dropped };
    size_t compile(const GraphLimits &limits = default_limits,
                   Declined declined = Declined::unsupported);
    const Graph &graph() const { return current_->graph; }
    Program &program() { return current_->program; }
    void use(size_t program) {
        sample();
        current_ = &programs_.at(program);
    }

    // Lengthens the sequences, and returns a step with random tokens and inputs that selects every
    // row, in random order, and wants every output. If the graph samples, each row is greedy.
    Step step(const std::vector<Chunk> &chunks);

    // Lets `adjust` change every step before `step` returns it, for inputs that cannot be random.
    void adjust_steps(std::function<void(Step &)> adjust) { adjust_ = std::move(adjust); }

    // Returns `wanted`, or the device's max_step_tokens if that is less. A longer step makes the
    // case unsupported.
    uint32_t fitting(uint32_t wanted) const;

    using Outputs = std::vector<std::vector<float>>;

    // A step's rows are sampled as late as the ABI allows, unless the case calls `sample` sooner.
    void submit(Step step);
    void sample();
    Outputs wait();
    Outputs run(Step step);

    // Returns the seconds that a step takes. The reference does not see it, and so can judge no
    // later step that reads a cache.
    double time(Step step);

    size_t steps_in_flight() const { return current_->in_flight.size(); }

    // Runs one sequence through steps of all the sizes at which kernels change paths.
    void run_every_size(const std::function<void(Step &)> &adjust = {});

    // Runs steps in which some sequences prefill while others decode.
    void run_mixed_batches();

    // Runs steps of these sizes on one sequence.
    void extend(Sequence &sequence, std::initializer_list<uint32_t> token_counts);

    // Returns a sequence that shares the full pages of `parent`, and has copies of its last and its
    // state.
    Sequence fork(const Sequence &parent);

    // Takes so many tokens of its last step back, in which it must have wanted its history.
    void rewind(Sequence &sequence, uint32_t tokens);

    // The next sequences to need pages get these.
    void release(Sequence &sequence);

    // Returns the largest error of the case as a share of its tolerance.
    double finish();

private:
    struct WeightData {
        std::vector<std::byte> storage;
        size_t offset = 0; // of the first byte in `storage`
        bool is_mapped = true;
    };

    struct PageCopy {
        uint32_t cache;
        uint32_t from;
        uint32_t to;
    };

    // The reference runs a step only when it is waited for, so later copies wait with it.
    struct Submission {
        Step step;
        Outputs outputs;
        std::vector<PageCopy> copies_after;
        std::chrono::steady_clock::time_point submitted_at;
    };

    struct CheckedProgram {
        Graph graph;
        Graph stand_ins; // its nodes' results follow the graph's inputs on the device
        std::vector<Judge> judges;
        std::deque<Submission> in_flight;
        std::vector<int32_t> choices; // of the last step, by row
        Program program;              // goes first, as its steps may still write their outputs
    };

    WeightId add_weight(const bp_weight_info &info, WeightData data);
    Graph take_new_part();
    Graph leave_out_declined(Graph &graph, Declined declined) const;
    std::span<const std::byte> weight_bytes(uint32_t index) const;
    std::vector<Matrix> run_reference(const Graph &graph, const Step &step);
    uint32_t page_in_table(uint32_t page, uint32_t table) const;
    bp_weight *load_weight(uint32_t index);
    void judge_outputs(const Submission &submission, std::vector<Matrix> &exact,
                       std::span<const bp_sampling> sampling);
    uint32_t take_page();
    uint32_t copy_page(uint32_t page, bool of_states);
    bool has_cache(bool of_states) const;
    void fill_page_tables(Step &step, const std::vector<Chunk> &chunks);

    Random random_;
    GraphBuilder builder_{default_limits};
    Reference reference_;
    std::deque<WeightData> weight_data_;
    uint32_t page_count_ = 64;
    std::vector<uint32_t> free_pages_;
    std::function<void(Step &)> adjust_;

    Session session_;
    std::map<uint32_t, Weight> weights_;
    std::map<uint32_t, Cache> caches_;
    std::deque<CheckedProgram> programs_;
    CheckedProgram *current_ = nullptr;
    bool owes_sampling_ = false; // for the newest step of the current program
};

} // namespace backplane::check
