#include "scheduler.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace backplane {
namespace {

// Computing fewer tokens than this twice costs less than one more step.
constexpr size_t min_shared_tokens = 32;

} // namespace

Scheduler::Scheduler(Engine &engine, std::function<bool(int32_t token)> ends_turn, Clock clock,
                     std::unique_ptr<Drafter> drafter)
    : engine_(engine), sequences_(engine.sequences()), ends_turn_(std::move(ends_turn)),
      clock_(std::move(clock)), drafter_(std::move(drafter)), prefixes_(sequences_),
      needs_checkpoints_(ends_turn_ && (sequences_.has_state() || sequences_.has_window())) {}

Scheduler::~Scheduler() {
    for (const Job &job : running_) {
        sequences_.truncate(job.sequence, 0);
    }
    sequences_.allow_new_pages(true);
}

Scheduler::Ticket Scheduler::add(GenerationRequest request) {
    engine_.check_prompt(request.prompt);
    PrefixKey text{.scope = request.cache_scope};
    for (const Span &span : std::exchange(request.prompt.spans, {})) {
        text.append(span);
    }
    const size_t length = text.tokens.size();
    const size_t room = engine_.context() + 1 - length; // the last token needs no place there
    Job job{
        .ticket = next_ticket_,
        .sampler = Sampler(request.sampling),
        .text = std::move(text),
        .prompt_length = length,
        .max_length = length + std::min(request.max_tokens, room),
        .outcome = {request.max_tokens <= room ? StopReason::length : StopReason::context_full}};
    job.request = std::move(request);
    waiting_.push_back(std::move(job));
    return next_ticket_++;
}

void Scheduler::cancel(Ticket ticket) {
    for (std::list<Job> *jobs : {&running_, &waiting_}) {
        if (const auto job = std::ranges::find(*jobs, ticket, &Job::ticket); job != jobs->end()) {
            if (jobs == &running_) {
                suspend(*job);
            }
            job->outcome.reason = StopReason::asked;
            end(*job);
        }
    }
}

Scheduler::Load Scheduler::load() const {
    Load load = totals_;
    load.running = running_.size();
    load.waiting = waiting_.size();
    for (const Job &job : running_) {
        load.held_tokens += sequences_.length(job.sequence);
    }
    return load;
}

void Scheduler::step() {
    const auto start = may_draft() ? std::optional(clock_()) : std::nullopt;
    const uint64_t drafted_before = totals_.drafted_tokens;
    while (can_queue_step() && run(schedule())) {
    }
    if (!in_flight_.empty()) {
        deliver();
    }
    if (start) {
        drafter_->record_step(static_cast<uint32_t>(totals_.drafted_tokens - drafted_before),
                              std::chrono::duration<double>(clock_() - *start).count());
    }
}

// ---- Starting requests ----

void Scheduler::admit() {
    size_t pending = 0;
    for (const Job &job : running_) {
        pending += std::max<size_t>(pending_count(job), 1);
    }
    while (!waiting_.empty() && running_.size() < engine_.max_sequences() &&
           pending < engine_.batch()) {
        Job &job = waiting_.front();
        if (job.length() == job.max_length) {
            end(job);
        } else if (start(job)) {
            pending += pending_count(job);
            running_.splice(running_.end(), waiting_, waiting_.begin());
        } else {
            break;
        }
    }
}

bool Scheduler::start(Job &job) {
    job.text.subgraph = engine_.subgraph_for(job.length());
    PrefixMatch match = prefixes_.find(job.text);
    for (const Job &other : running_) {
        match.consider(sequences_, other.sequence, other.text);
    }
    if (should_follow_another(match)) {
        return false;
    }
    job.sequence = match.length == 0 ? sequences_.unused_number() : sequences_.copy(match.sequence);
    sequences_.truncate(job.sequence, match.length);

    // Every answer must have room for one more page, or the new job would be preempted at once.
    const auto near_growth = [&](const Job &growing) {
        const size_t end = std::min(growing.length() + BP_PAGE_TOKENS, growing.max_length - 1);
        return Growth{growing.sequence, end - sequences_.length(growing.sequence)};
    };
    std::vector growths = {near_growth(job)};
    std::ranges::transform(running_, std::back_inserter(growths), near_growth);
    if (!running_.empty() && !make_room(growths)) {
        suspend(job);
        return false;
    }

    job.checkpoints = choose_checkpoints(match);
    if (!std::exchange(job.has_started, true)) {
        job.outcome.cached_tokens = match.length;
        totals_.cached_tokens += match.length;
        totals_.prompt_tokens += job.length();
    }
    return true;
}

// Returns whether a running job is about to compute much more of this prompt.
bool Scheduler::should_follow_another(const PrefixMatch &match) {
    for (Job &other : running_) {
        const size_t common =
            std::min(common_length(match.prompt, other.text), match.prompt.tokens.size() - 1);
        if (common > sequences_.length(other.sequence) &&
            common >= match.length + min_shared_tokens) {
            if (needs_checkpoints_) {
                other.checkpoints.insert(common);
            }
            return true;
        }
    }
    return false;
}

// A template may rewrite an earlier turn, so the next prompt of a conversation is only sure to
// share the whole turns. The first turn is the system's, which other conversations share too.
std::set<size_t> Scheduler::choose_checkpoints(const PrefixMatch &match) const {
    if (!needs_checkpoints_) {
        return {};
    }
    const auto prompt = std::span(match.prompt.tokens).first(match.prompt.tokens.size() - 1);
    const auto through_last_turn =
        prompt.rend() - std::ranges::find_if(prompt.rbegin(), prompt.rend(), ends_turn_);
    const auto through_first_turn = std::ranges::find_if(prompt, ends_turn_) - prompt.begin() + 1;

    std::set lengths = {prompt.size(), static_cast<size_t>(through_last_turn)};
    for (const size_t shared : {static_cast<size_t>(through_first_turn), match.common}) {
        if (shared >= match.length + min_shared_tokens && shared < prompt.size()) {
            lengths.insert(shared);
        }
    }
    return lengths;
}

bool Scheduler::make_room(std::span<const Growth> growths) {
    while (!sequences_.has_room(growths)) {
        if (!prefixes_.evict_page()) {
            return false;
        }
    }
    return true;
}

// ---- Schedule, run, deliver ----

// Each stage can have a step in flight. A single stage may run one more step ahead, which assumes
// that each answer takes its best token. A recurrent state could not take a wrong one back, and a
// draft can only follow a token that is known.
bool Scheduler::can_queue_step() {
    if (in_flight_.size() != 1 || engine_.stage_count() != 1) {
        return in_flight_.size() < engine_.stage_count();
    }
    return std::ranges::all_of(in_flight_.front(), [&](const Row &row) {
        return !row.job ||
               (engine_.can_run_ahead() && !row.drafted && row.job->sampler.is_greedy() &&
                (row.job->request.sampling.banned.empty() || !sequences_.has_state()) &&
                draft_length(*row.job) == 0);
    });
}

// Returns how many tokens each running job adds in the next step, and finds the pages for them. A
// step runs one subgraph, so the subgraphs that have work take turns.
std::vector<Growth> Scheduler::schedule() {
    sequences_.allow_new_pages(engine_.can_touch_new_pages());
    admit();
    std::vector<Growth> growths;
    for (uint32_t turn = 0; turn < engine_.subgraph_count(); ++turn) {
        subgraph_ = (subgraph_ + 1) % engine_.subgraph_count();
        growths = share_batch();
        if (std::ranges::any_of(growths, [](const Growth &growth) { return growth.tokens != 0; })) {
            break;
        }
    }
    while (!make_room(growths)) {
        if (running_.size() > 1) {
            requeue(running_.back());
            ++totals_.preemptions;
        } else { // One text always fits, unless its memory was lent.
            Job &job = running_.front();
            job.outcome.error = std::make_exception_ptr(std::runtime_error(
                "the text has outgrown the memory that this runtime's models share; free one of "
                "them, or shorten the text"));
            suspend(job);
            end(job);
        }
        growths.pop_back();
    }
    return growths;
}

// Each job of the subgraph gets a token, and the rest of the batch goes to the oldest prompts. With
// several stages the answers take turns in as many groups, so that every stage has work. Where
// there are jobs of several subgraphs, those are the groups.
std::vector<Growth> Scheduler::share_batch() {
    const auto takes_part = [&](const Job &job) { return job.text.subgraph == subgraph_; };
    const size_t groups = std::ranges::all_of(running_, takes_part) ? engine_.stage_count() : 1;
    size_t answers_left = (running_.size() + groups - 1) / groups;
    size_t spare = engine_.batch() - running_.size();
    std::vector<Growth> growths;
    for (const Job &job : running_) {
        size_t &count = growths.emplace_back(Growth{job.sequence, 0}).tokens;
        if (!takes_part(job)) {
            continue;
        }
        if (const size_t pending = pending_count(job); pending == 0) {
            count = engine_.can_run_ahead() && room_ahead(job) != 0 ? 1 : 0;
        } else if (pending > 1) {
            const size_t held = sequences_.length(job.sequence);
            const auto next = job.checkpoints.upper_bound(held);
            count = std::min(next == job.checkpoints.end() ? pending : *next - held, 1 + spare);
            spare -= count - 1;
        } else if (answers_left != 0) {
            count = 1 + draft_length(job);
            --answers_left;
        }
    }
    return growths;
}

// Queues the step. Returns false if it has nothing to compute.
bool Scheduler::run(std::span<const Growth> growths) {
    std::vector<int32_t> tokens;
    tokens.reserve(engine_.batch()); // so that the feeds can point into it
    std::vector<Feed> feeds;
    std::vector<Row> rows;
    Logits logits = Logits::best_only;
    for (auto growth = growths.begin(); Job & job : running_) {
        const size_t count = growth++->tokens;
        if (count == 0) {
            continue;
        }
        const size_t first_row = rows.size();
        const size_t pending = pending_count(job);
        const auto known = std::span(job.text.tokens).last(pending).first(std::min(count, pending));
        tokens.insert(tokens.end(), known.begin(), known.end());
        if (pending == 0) {
            const std::vector<Row> &awaited = in_flight_.back();
            tokens.push_back(
                BP_PREVIOUS_CHOICE(std::ranges::find(awaited, &job, &Row::job) - awaited.begin()));
        } else if (count > pending) {
            const auto length = static_cast<uint32_t>(count - pending);
            for (const int32_t token : drafter_->draft(job.text.tokens, length)) {
                tokens.push_back(token);
                rows.push_back({&job, token});
            }
            totals_.drafted_tokens += length;
            job.outcome.drafted_tokens += length;
        }
        if (count >= pending) {
            rows.push_back({&job});
            if (std::max(job.sampler.candidates_needed(), job.request.candidates) >
                engine_.ranked_count()) {
                logits = Logits::all;
            }
        }
        feeds.push_back({job.sequence, std::span(tokens).last(count),
                         static_cast<uint32_t>(rows.size() - first_row)});
    }
    if (feeds.empty()) {
        return false;
    }
    engine_.submit(feeds, logits, subgraph_);
    in_flight_.push_back(std::move(rows));
    totals_.computed_tokens += tokens.size();
    ++totals_.steps;

    for (Job &job : running_) {
        if (job.checkpoints.erase(sequences_.length(job.sequence)) != 0) {
            prefixes_.save(job.sequence, job.text);
        }
    }
    return true;
}

// The step stays in flight meanwhile, so that a rejected draft can forget its later rows.
void Scheduler::deliver() {
    const std::vector<Prediction> predictions = engine_.wait_unchecked();
    for (size_t index = 0; index < predictions.size(); ++index) {
        if (const Row row = in_flight_.front()[index]; row.job) {
            deliver_row(*row.job, row.drafted, predictions[index]);
        }
    }
    in_flight_.pop_front();
}

// The sampler sees the same predictions in the same order as it would without drafts.
void Scheduler::deliver_row(Job &job, std::optional<int32_t> drafted,
                            const Prediction &prediction) {
    try {
        prediction.check();
        const int32_t token = job.sampler.choose(prediction, job.text.tokens);
        // Without a draft, a step that runs ahead may have assumed the best token.
        if (token != drafted.value_or(prediction.best())) {
            forget_rows(job);
            sequences_.truncate(job.sequence, job.length());
        }
        job.text.tokens.push_back(token);
        ++totals_.generated_tokens;
        if (!job.request.on_token(token, prediction)) {
            job.outcome.reason = StopReason::asked;
        } else if (job.length() < job.max_length) {
            if (token == drafted) {
                ++totals_.accepted_tokens;
                ++job.outcome.accepted_tokens;
            }
            if (engine_.subgraph_for(job.length()) != job.text.subgraph) {
                requeue(job); // to compute its whole text again, as a long one
            }
            return;
        }
        if (drafted) { // the cache keeps what it would have without drafts
            sequences_.truncate(job.sequence, job.length() - 1);
        }
    } catch (...) {
        job.outcome.error = std::current_exception();
        sequences_.truncate(job.sequence, 0);
    }
    suspend(job);
    end(job);
}

// ---- Drafts ----

// Only an answer that has the engine to itself gets drafts. Beside other requests, a step's spare
// room is better spent on tokens that are sure to count.
bool Scheduler::may_draft() const {
    return engine_.max_draft_length() != 0 && running_.size() == 1 && waiting_.empty() &&
           running_.front().length() > running_.front().prompt_length &&
           pending_count(running_.front()) <= 1;
}

// A draft evicts nothing from the prefix cache, and frees no page of a window that it may need
// again.
uint32_t Scheduler::draft_length(const Job &job) {
    if (!may_draft()) {
        return 0;
    }
    const size_t position = job.length() - 1;
    auto limit =
        static_cast<uint32_t>(std::min<size_t>(engine_.max_draft_length(), room_ahead(job)));
    while (limit != 0 && !(sequences_.windows_stay(position, position + limit) &&
                           sequences_.has_room(std::array{Growth{job.sequence, 1 + limit}}))) {
        --limit;
    }
    return drafter_->draft_length(job.ticket, job.text.tokens, limit);
}

// ---- Stopping requests ----

// Makes a running job the next to start.
void Scheduler::requeue(Job &job) {
    suspend(job);
    waiting_.splice(waiting_.begin(), running_,
                    std::ranges::find(running_, job.ticket, &Job::ticket));
}

// Leaves the job's pages to the prefix cache, where they are free for anyone who needs them.
void Scheduler::suspend(Job &job) {
    forget_rows(job);
    prefixes_.save(job.sequence, job.text);
    sequences_.truncate(job.sequence, 0);
}

void Scheduler::forget_rows(const Job &job) {
    for (std::vector<Row> &rows : in_flight_) {
        for (Row &row : rows) {
            row.job = row.job == &job ? nullptr : row.job;
        }
    }
}

void Scheduler::end(Job &job) {
    if (job.request.on_end) {
        job.request.on_end(job.outcome);
    }
    const auto is_it = [ticket = job.ticket](const Job &other) { return other.ticket == ticket; };
    running_.remove_if(is_it);
    waiting_.remove_if(is_it);
}

// ---- Lengths ----

// Returns how many of the job's tokens its sequence lacks. With none, it awaits a prediction.
size_t Scheduler::pending_count(const Job &job) const {
    return job.length() - sequences_.length(job.sequence);
}

// Returns how many tokens a step may add beyond those that are known. The last token of an answer
// needs no step, and a short text may not outgrow its subgraph.
size_t Scheduler::room_ahead(const Job &job) const {
    return std::min<size_t>(job.max_length - 1, engine_.max_length(job.text.subgraph)) -
           job.length();
}

} // namespace backplane
