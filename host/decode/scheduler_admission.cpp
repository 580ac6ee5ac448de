// The part of the Scheduler that decides which requests start, and from which cached prefix.
#include <algorithm>

#include "scheduler.hpp"

namespace backplane {
namespace {

// A request may pass others in the queue while a prompt that is this many times as long is read.
constexpr size_t long_prompt_ratio = 4;

// Each running job has its own copy of its biases, and a step sends them all to the device.
constexpr size_t max_running_biases = 1 << 20;

// Copying a shared page takes a GPU about as long as this many tokens of a large step. Most prompts
// share their first token or two with any other.
constexpr size_t page_copy_tokens = 4;

// The host takes some 20 microseconds to start a request, and the device should not wait for it.
constexpr size_t max_starts_per_step = 128;

// A template's opening of an answer is no longer than this.
constexpr size_t max_opening_tokens = 16;

// A checkpoint cuts a step and copies a state, which every running job waits for. So it must save
// this many tokens for each of them.
constexpr size_t checkpoint_tokens_per_job = 2;

} // namespace

// Starts as many requests as the next step has tokens for, and the short ones that would otherwise
// wait for a long prompt. None passes a request that lacks pages.
void Scheduler::admit() {
    if (waiting_.empty() || running_.size() == engine_.max_sequences()) {
        return;
    }
    Backlog backlog = measure_backlog();
    const size_t max_running =
        std::min<size_t>(engine_.max_sequences(), running_.size() + max_starts_per_step);
    for (auto next = waiting_.begin(); next != waiting_.end() && running_.size() < max_running;) {
        Job &job = *next++;
        const bool is_full = backlog.tokens >= engine_.batch();
        if (is_full && (backlog.short_tokens >= engine_.batch() ||
                        backlog.longest_prompt < engine_.batch() / 2)) {
            return;
        }
        if (job.length() == job.max_length && !job.is_scoring()) {
            end(job);
            continue;
        }
        if ((job.awaited.length != 0 && prefixes_.is_running(job.awaited.sequence) &&
             sequences_.length(job.awaited.sequence) < job.awaited.length) ||
            (backlog.biases != 0 && backlog.biases + job.bias_count() > max_running_biases) ||
            (is_full && !may_overtake(job, backlog))) {
            continue;
        }
        try {
            const PrefixMatch match = find_prefix(job);
            job.awaited = match.coming;
            if (job.awaited.length == 0) {
                if (!start(job, match, backlog)) {
                    return;
                }
            } else if (needs_checkpoints_) {
                std::ranges::find(running_, job.awaited.sequence, &Job::sequence)
                    ->checkpoints.insert(job.awaited.length);
            }
        } catch (const std::bad_alloc &) {
            fail(job, std::current_exception());
        }
    }
}

Scheduler::Backlog Scheduler::measure_backlog() const {
    Backlog backlog;
    std::vector<Growth> growths;
    std::vector<size_t> pending;
    for (const Job &job : running_) {
        growths.push_back(near_growth(job));
        pending.push_back(std::max<size_t>(pending_count(job), 1));
        backlog.tokens += pending.back();
        backlog.longest_prompt = std::max(backlog.longest_prompt, pending.back());
        backlog.biases += job.bias_count();
    }
    for (const size_t tokens : pending) {
        backlog.short_tokens += tokens * long_prompt_ratio <= backlog.longest_prompt ? tokens : 0;
    }
    backlog.pages = sequences_.pages_needed(growths);
    return backlog;
}

bool Scheduler::may_overtake(Job &job, const Backlog &backlog) {
    if (!job.uncached_length) {
        find_prefix(job);
    }
    return *job.uncached_length * long_prompt_ratio <= backlog.longest_prompt;
}

// A token is computed in any case if the prediction after it is needed.
PrefixMatch Scheduler::find_prefix(Job &job) {
    job.text.subgraph = engine_.subgraph_for(job.length());
    const PrefixMatch match =
        prefixes_.find(job.text, (job.is_scoring() ? job.scored_length : job.length()) - 1);
    job.uncached_length = job.length() - match.start.length;
    return match;
}

// Returns false if the pages are too few.
bool Scheduler::start(Job &job, const PrefixMatch &match, Backlog &backlog) {
    const size_t cached =
        running_.empty() || match.start.length >= page_copy_tokens ? match.start.length : 0;
    job.sequence = cached == 0 ? sequences_.unused_number() : sequences_.copy(match.start.sequence);
    sequences_.truncate(job.sequence, cached);

    std::vector<size_t> pages = sequences_.pages_needed(std::array{near_growth(job)});
    std::ranges::transform(pages, backlog.pages, pages.begin(), std::plus());
    if (!running_.empty() && !prefixes_.make_room(pages)) {
        suspend(job);
        return false;
    }

    job.checkpoints = choose_checkpoints(job, match);
    prefixes_.add_running(job.sequence, job.text, match.branches);
    if (!job.sampler) {
        job.sampler.emplace(job.request.sampling, engine_.vocabulary_size(), job.text.tokens);
        job.outcome.cached_tokens = cached;
        totals_.cached_tokens += cached;
        totals_.prompt_tokens += job.length();
    }
    running_.splice(running_.end(), waiting_, jobs_.at(job.ticket));
    job.is_running = true;

    const size_t pending = pending_count(job);
    backlog.tokens += pending;
    backlog.longest_prompt = std::max(backlog.longest_prompt, pending);
    backlog.short_tokens += pending * long_prompt_ratio <= backlog.longest_prompt ? pending : 0;
    backlog.biases += job.bias_count();
    backlog.pages = std::move(pages);
    return true;
}

// Every answer must have room for one more page, or a new job would be preempted at once.
Growth Scheduler::near_growth(const Job &job) const {
    const size_t end = std::clamp(job.max_length - 1, job.length(), job.length() + BP_PAGE_TOKENS);
    return {job.sequence, end - sequences_.length(job.sequence)};
}

// A template may write an answer otherwise once it is history, and its opening too. So the next
// prompt of a conversation is only sure to share this one up to that opening, which follows the
// last turn. The first turn is the system's, which other conversations share too.
std::set<size_t> Scheduler::choose_checkpoints(const Job &job, const PrefixMatch &match) const {
    if (!needs_checkpoints_) {
        return {};
    }
    const auto prompt = std::span(job.text.tokens).first(job.length() - 1);
    const size_t through_last_turn =
        prompt.rend() - std::ranges::find_if(prompt.rbegin(), prompt.rend(), ends_turn_);
    const size_t through_first_turn = std::ranges::find_if(prompt, ends_turn_) - prompt.begin() + 1;
    const size_t before_opening = prompt.size() - std::min(prompt.size(), max_opening_tokens);

    const size_t first_useful = match.start.length + checkpoint_tokens_per_job * running_.size();
    std::set lengths = {prompt.size(), through_last_turn};
    for (const size_t shared : {through_first_turn, match.common,
                                before_opening > through_last_turn ? before_opening : 0}) {
        if (shared >= match.start.length + min_shared_tokens && shared < prompt.size()) {
            lengths.insert(shared);
        }
    }
    lengths.erase(lengths.begin(), lengths.upper_bound(first_useful));
    return lengths;
}

} // namespace backplane
