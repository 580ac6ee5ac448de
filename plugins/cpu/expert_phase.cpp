// The matmuls with experts. A visit is one token's use of one expert. Visits are sorted by expert,
// so that each matrix is read once for all the tokens that chose it.
#include <algorithm>
#include <numeric>
#include <span>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

// The sums of a batch stay in the L1 cache.
constexpr uint32_t kBatchVisits = 128;

// A task takes several strips through each batch while its activations are near, but leaves enough
// tasks for the workers to even out their loads.
constexpr uint32_t kMaxTaskStrips = 8;
constexpr uint32_t kTasksPerWorker = 4;

struct Visit {
    uint32_t token;
    uint32_t choice; // its place in the token's routing
};

// Consecutive visits to one expert.
struct Batch {
    uint32_t expert;
    uint32_t first;
    uint32_t count;
};

// The first node that reads a routing asks for the chosen experts of all such nodes. Returns their
// matrices that stay in the file, or none for a later node.
std::vector<const Weight *> matrices_to_request(const Assembly &assembly, const bp_node &node) {
    std::vector<const Weight *> matrices;
    bool has_met_node = false;
    for (uint32_t i = 0; i < assembly.graph.nodes.count; ++i) {
        const bp_node &other = *bp_graph_node(&assembly.graph, i);
        if (plugin::uses_experts(other) && other.inputs[1] == node.inputs[1]) {
            has_met_node |= other.output == node.output;
            if (!has_met_node) {
                return {};
            }
            if (const Weight *matrix = assembly.weights[other.weights[0]];
                matrix->stays_in_file()) {
                matrices.push_back(matrix);
            }
        }
    }
    return matrices;
}

class ExpertPhase : public Phase {
public:
    ExpertPhase(Assembly &assembly, const bp_node &node)
        : session_(assembly.session), node_(node), experts_(*assembly.weights[node.weights[0]]),
          biases_(assembly.vector(node.weights[1])), info_(experts_.info()),
          choices_(bp_graph_value(&assembly.graph, node.inputs[1])->width / 2),
          quantizes_(formats::has_integers(info_.type)) {
        experts_.load_strips();
        requested_ = matrices_to_request(assembly, node);
        const uint32_t max_visits =
            choices_ *
            bp_max_row_count(bp_graph_value(&assembly.graph, node.output), &assembly.graph);
        visits_.reserve(max_visits);
        batches_.reserve(info_.depth + max_visits / kBatchVisits);
        starts_.resize(info_.depth + 1);

        Carver shared;
        carve_input(shared, max_visits);
        session_.phase_scratch.reserve(shared.used());
        if (session_.kernels.tiles) {
            session_.phase_scratch.reserve(
                TileInput::bytes(info_.columns, max_visits, !quantizes_));
        }
        Carver own;
        carve_workspace(own);
        session_.reserve_worker_scratch(own.used());
    }

    void run(const Frame &frame, Worker &worker) override {
        if (frame.values[node_.output].rows == 0) {
            return;
        }
        worker.share(1, [&](uint32_t) { sort_visits(frame.values[node_.inputs[1]]); });
        if (!requested_.empty()) {
            worker.share(batches_.size() * requested_.size(), [&](uint32_t task) {
                requested_[task % requested_.size()]->request_expert(
                    batches_[task / requested_.size()].expert);
            });
        }

        Carver shared(session_.phase_scratch);
        const Input input = carve_input(shared, visits_.size());
        worker.share(visits_.size(), [&](uint32_t visit) { gather(frame, visit, input); });

        Carver own(session_.worker_scratch[worker.index()]);
        const Workspace workspace = carve_workspace(own);
        if (node_.op == BP_OP_EXPERT_SUM) {
            add_up(frame, input, workspace, worker);
        } else {
            scatter(frame, input, workspace, worker);
        }
    }

private:
    // In the order of the visits, and in the one form that the weights and the step need.
    struct Input {
        float *floats;
        ActivationChunk *chunks;
        TileInput rounded;
    };

    struct Workspace {
        StripSums *sums;
        std::byte *strip;
    };

    Input carve_input(Carver &carver, size_t visits) const {
        return {carver.take<float>(quantizes_ ? 0 : visits * info_.columns),
                carver.take<ActivationChunk>(
                    quantizes_ ? visits * divide_up(info_.columns, kChunkColumns) : 0),
                TileInput(session_, info_.columns, visits, !quantizes_)};
    }

    Workspace carve_workspace(Carver &carver) const {
        return {carver.take<StripSums>(session_.kernels.tiles ? kTileTaskSums : kBatchVisits),
                carver.take<std::byte>(experts_.scratch_bytes())};
    }

    // A counting sort, within the room that the constructor reserved.
    void sort_visits(const Matrix &routing) {
        const auto each_visit = [&](auto handle) {
            for (uint32_t token = 0; token < routing.rows; ++token) {
                for (uint32_t choice = 0; choice < choices_; ++choice) {
                    handle(static_cast<uint32_t>(routing.row(token)[choice]), Visit{token, choice});
                }
            }
        };
        std::ranges::fill(starts_, 0);
        each_visit([&](uint32_t expert, Visit) { ++starts_[expert + 1]; });
        const size_t chosen = starts_.size() - std::ranges::count(starts_, 0U);
        std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

        // The cost of either way is linear in the visits to an expert, so their mean decides.
        on_tiles_ = session_.kernels.tiles && starts_.back() >= kMinTileTokens * chosen;
        const uint32_t batch_visits = on_tiles_ ? kTileBlockTokens : kBatchVisits;

        batches_.clear();
        for (uint32_t expert = 0; expert < info_.depth; ++expert) {
            const uint32_t end = starts_[expert + 1];
            for (uint32_t first = starts_[expert]; first < end; first += batch_visits) {
                batches_.push_back({expert, first, std::min(batch_visits, end - first)});
            }
        }
        visits_.resize(starts_.back());
        each_visit([&](uint32_t expert, Visit visit) { visits_[starts_[expert]++] = visit; });
    }

    void gather(const Frame &frame, size_t index, const Input &input) const {
        const auto [token, choice] = visits_[index];
        const size_t run = node_.op == BP_OP_EXPERT_SUM ? choice : 0;
        const float *row = frame.values[node_.inputs[0]].row(token) + run * info_.columns;
        if (on_tiles_) {
            input.rounded.set(index, row);
        } else if (quantizes_) {
            session_.kernels.quantize(row, info_.columns, input.chunks + index, visits_.size());
        } else {
            std::copy_n(row, info_.columns, input.floats + index * info_.columns);
        }
    }

    uint32_t rows_in(uint32_t strip) const {
        return std::min(kStripRows, info_.rows - strip * kStripRows);
    }

    void start_sums(const Batch &batch, uint32_t strip, StripSums *sums) const {
        StripSums start{};
        if (biases_) {
            std::copy_n(biases_ + size_t{batch.expert} * info_.rows + size_t{strip} * kStripRows,
                        rows_in(strip), start.rows);
        }
        std::fill_n(sums, batch.count, start);
    }

    // Calls deliver(visit, first_row, results) for each visit of the batch and strip of the run.
    template <class Deliver>
    void multiply(const Batch &batch, StripRange run, const Input &input,
                  const Workspace &workspace, Deliver deliver) const {
        const uint32_t first_of_expert = batch.expert * experts_.strip_count();
        const auto deliver_sums = [&](uint32_t visit, uint32_t strip, const StripSums *sums) {
            deliver(visits_[batch.first + visit], strip * kStripRows,
                    std::span(sums[visit].rows, rows_in(strip)));
        };
        if (on_tiles_) {
            const size_t stride = whole_tiles(batch.count);
            for (uint32_t i = 0; i < run.count; ++i) {
                start_sums(batch, run.first + i, workspace.sums + i * stride);
            }
            experts_.multiply({first_of_expert + run.first, run.count},
                              input.rounded.block(batch.first, batch.count), workspace.sums,
                              workspace.strip);
            for (uint32_t visit = 0; visit < batch.count; ++visit) {
                for (uint32_t i = 0; i < run.count; ++i) {
                    deliver_sums(visit, run.first + i, workspace.sums + i * stride);
                }
            }
            return;
        }

        const Activations activations{
            .columns = info_.columns,
            .tokens = batch.count,
            .floats = quantizes_ ? nullptr : input.floats + size_t{batch.first} * info_.columns,
            .chunks = quantizes_ ? input.chunks + batch.first : nullptr,
            .chunk_stride = visits_.size()};
        for (uint32_t strip = run.first; strip < run.first + run.count; ++strip) {
            start_sums(batch, strip, workspace.sums);
            experts_.multiply(first_of_expert + strip, activations, workspace.sums,
                              workspace.strip);
            for (uint32_t visit = 0; visit < batch.count; ++visit) {
                deliver_sums(visit, strip, workspace.sums);
            }
        }
    }

    // A task is one strip, or on tiles a run of them, for one batch.
    void scatter(const Frame &frame, const Input &input, const Workspace &workspace,
                 Worker &worker) const {
        const Matrix &out = frame.values[node_.output];
        const uint32_t strips = experts_.strip_count();
        const uint32_t runs = on_tiles_ ? divide_up(strips, kRunStrips) : strips;
        worker.share(batches_.size() * runs, [&](uint32_t task) {
            multiply(batches_[task / runs], nth_run(task % runs, runs, strips), input, workspace,
                     [&](Visit visit, uint32_t first_row, std::span<const float> results) {
                         float *run = out.row(visit.token) + size_t{visit.choice} * info_.rows;
                         std::ranges::copy(results, run + first_row);
                     });
        });
    }

    // A task owns some columns of the output and goes through all experts, so the order of the
    // additions does not depend on the number of threads.
    void add_up(const Frame &frame, const Input &input, const Workspace &workspace,
                Worker &worker) const {
        const Matrix &routing = frame.values[node_.inputs[1]];
        const Matrix &out = frame.values[node_.output];
        const auto add = [&](Visit visit, uint32_t first_row, std::span<const float> results) {
            const float share = routing.row(visit.token)[choices_ + visit.choice];
            float *sums = out.row(visit.token) + first_row;
            for (size_t i = 0; i < results.size(); ++i) {
                sums[i] += share * results[i];
            }
        };

        const uint32_t strips = experts_.strip_count();
        const uint32_t task_strips =
            std::clamp(strips / (kTasksPerWorker * session_.pool.size()), 1U, kMaxTaskStrips);
        const uint32_t runs = on_tiles_ ? tile_run_count(strips, 1, session_.pool.size())
                                        : divide_up(strips, task_strips);
        worker.share(runs, [&](uint32_t task) {
            const StripRange run = nth_run(task, runs, strips);
            const uint32_t end = run.first + run.count;
            for (uint32_t token = 0; token < out.rows; ++token) {
                std::fill(out.row(token) + size_t{run.first} * kStripRows,
                          out.row(token) + std::min(end * kStripRows, out.width), 0.0f);
            }
            for (const Batch &batch : batches_) {
                multiply(batch, run, input, workspace, add);
            }
        });
    }

    Session &session_;
    bp_node node_;
    Weight &experts_;
    const float *biases_;
    bp_weight_info info_;
    uint32_t choices_;
    bool quantizes_;
    std::vector<const Weight *> requested_;

    // For the current step.
    bool on_tiles_ = false;
    std::vector<uint32_t> starts_; // by expert, in `visits_`
    std::vector<Visit> visits_;
    std::vector<Batch> batches_;
};

} // namespace

std::unique_ptr<Phase> make_expert_phase(Assembly &assembly, const bp_node &node) {
    return std::make_unique<ExpertPhase>(assembly, node);
}

} // namespace backplane::cpu
