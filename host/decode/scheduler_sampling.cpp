// The part of the Scheduler that says how each row of a step is sampled.
#include <stdexcept>

#include "scheduler.hpp"

namespace backplane {
namespace {

// With this bias a device chooses the token, and so tells its logit.
constexpr float decisive_bias = 1e30f;

} // namespace

// Works out how each row of the oldest step is sampled, unless that has been done.
void Scheduler::sample() {
    if (in_flight_.empty() || in_flight_.front().is_sampled) {
        return;
    }
    const std::vector<Row> &rows = in_flight_.front().rows;
    std::vector<Job *> constrained;
    for (const Row &row : rows) {
        if (row.job && row.kind == Row::Kind::answer) {
            row.job->sampling = row.job->sampler->next();
            if (row.job->request.constraint) {
                constrained.push_back(row.job);
            }
        }
    }
    if (!constrained.empty()) {
        mask_workers_.run(constrained.size(), [&](size_t index) {
            try {
                prepare_sampling(*constrained[index]);
            } catch (...) {
                constrained[index]->outcome.error = std::current_exception();
            }
        });
        for (Job *job : constrained) {
            if (job->outcome.error) {
                end(*job);
            }
        }
    }

    if (engine_.samples()) {
        std::vector<bp_sampling> samplings(rows.size(), greedy_sampling);
        std::vector<bp_adjustment> decisive(rows.size());
        for (size_t index = 0; index < rows.size(); ++index) {
            const auto &[job, kind, position, drafted] = rows[index];
            if (job && kind != Row::Kind::prompt) {
                if (kind == Row::Kind::answer || samples_drafts_on_device(*job)) {
                    samplings[index] = job->sampling;
                }
            } else if (job) {
                const auto token = static_cast<uint32_t>(job->text.tokens[position]);
                decisive[index] = {token, decisive_bias, 1, 0};
                samplings[index].adjustments = &decisive[index];
                samplings[index].adjustment_count = token < engine_.vocabulary_size() ? 1 : 0;
            }
        }
        engine_.sample(samplings);
    }
    in_flight_.front().is_sampled = true;
}

// Several threads may call this at once, for different jobs.
void Scheduler::prepare_sampling(Job &job) const {
    job.sampling = job.sampler->next();
    if (Constraint *constraint = job.request.constraint.get()) {
        while (job.constrained_length < job.length()) {
            constraint->accept(job.text.tokens[job.constrained_length++]);
        }
        const std::span<const uint32_t> mask = constraint->mask();
        if (!mask.empty() && mask.size() * 32 < engine_.vocabulary_size()) {
            throw std::logic_error("a constraint's mask does not cover the vocabulary");
        }
        job.sampling.mask = mask.empty() ? nullptr : mask.data();
    }
}

// A draw, a penalty or a mask depends on the tokens before it. So the host samples the rows after a
// drafted token, each once that token has proved right.
bool Scheduler::samples_drafts_on_device(const Job &job) const {
    const SamplingOptions &options = job.request.sampling;
    return engine_.samples() && options.temperature <= 0 && !options.has_penalties() &&
           !job.request.constraint;
}

} // namespace backplane
