#include "scheduler.hpp"

#include <algorithm>
#include <utility>

namespace backplane {
namespace {

// Computing fewer tokens than this twice costs less than a step more.
constexpr size_t worthwhile_tokens = 32;

} // namespace

Scheduler::Scheduler(Engine &engine, std::function<bool(int32_t token)> ends_turn, Clock clock)
    : engine_(engine), sequences_(engine.sequences()), ends_turn_(std::move(ends_turn)),
      clock_(std::move(clock)), prefixes_(sequences_) {}

Scheduler::~Scheduler() {
    for (const Job &job : running_) {
        sequences_.truncate(job.sequence, 0);
    }
}

Scheduler::Ticket Scheduler::add(GenerationRequest request) {
    engine_.check_prompt(request.prompt);
    // The last token needs no place in the context.
    const size_t room = engine_.context() + 1 - request.prompt.size();
    Job job{
        .ticket = next_ticket_,
        .sampler = Sampler(request.sampling),
        .last_length = request.prompt.size() + std::min(request.max_tokens, room),
        .outcome = {request.max_tokens <= room ? StopReason::length : StopReason::context_full}};
    job.tokens = std::exchange(request.prompt, {});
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
    if (!may_draft() || !running_.front().repetition || unfed_count(running_.front()) > 1) {
        plain_step(true);
        return;
    }
    const auto start = clock_();
    const uint32_t length = draft_length(running_.front());
    const uint32_t drafted = in_flight_.empty() ? length : 0;
    if (drafted != 0) {
        drafting_step(running_.front(), drafted);
    } else {
        plain_step(length == 0); // a draft can only follow a token that is known
    }
    accounts_.add_step(drafted, std::chrono::duration<double>(clock_() - start).count());
}

Outcome Scheduler::generate(GenerationRequest request, const std::function<bool()> &is_cancelled) {
    Outcome result;
    request.on_end = [&result, own = std::move(request.on_end)](const Outcome &outcome) {
        result = outcome;
        if (own) {
            own(outcome);
        }
    };
    const Ticket ticket = add(std::move(request));
    while (!is_idle()) {
        if (is_cancelled && is_cancelled()) {
            cancel(ticket);
        }
        step();
    }
    if (result.error) {
        std::rethrow_exception(result.error);
    }
    return result;
}

// ---- Starting requests ----

void Scheduler::admit() {
    size_t unfed = 0;
    for (const Job &job : running_) {
        unfed += std::max<size_t>(unfed_count(job), 1);
    }
    while (!waiting_.empty() && running_.size() < engine_.most_feeds() && unfed < engine_.batch()) {
        Job &job = waiting_.front();
        if (job.tokens.size() == job.last_length) {
            end(job);
        } else if (start(job)) {
            unfed += unfed_count(job);
            running_.splice(running_.end(), waiting_, waiting_.begin());
        } else {
            break;
        }
    }
}

bool Scheduler::start(Job &job) {
    // The last token is computed in any case, for its prediction.
    PrefixMatch match =
        prefixes_.find(job.request.cache_scope, std::span(job.tokens).first(job.tokens.size() - 1));
    for (const Job &other : running_) {
        if (other.request.cache_scope == job.request.cache_scope) {
            match.consider(sequences_, other.sequence, other.tokens);
        }
    }
    if (should_follow_another(job, match)) {
        return false;
    }
    job.sequence = match.length == 0 ? sequences_.new_number() : sequences_.copy(match.sequence);
    sequences_.truncate(job.sequence, match.length);

    // With a page of each answer, so that the newcomer does not have to step back at once.
    const auto near_growth = [&](const Job &growing) {
        const size_t end =
            std::min(growing.tokens.size() + BP_PAGE_TOKENS, growing.last_length - 1);
        return Growth{growing.sequence, end - sequences_.length(growing.sequence)};
    };
    std::vector growths = {near_growth(job)};
    std::ranges::transform(running_, std::back_inserter(growths), near_growth);
    if (!running_.empty() && !make_room(growths)) {
        suspend(job);
        return false;
    }

    job.save_at = lengths_to_save(match);
    if (!std::exchange(job.has_started, true)) {
        job.outcome.cached_tokens = match.length;
        totals_.cached_tokens += match.length;
        totals_.prompt_tokens += job.tokens.size();
    }
    return true;
}

// Whether a running job is about to compute much more of this prompt.
bool Scheduler::should_follow_another(const Job &job, const PrefixMatch &match) {
    for (Job &other : running_) {
        const size_t common = common_length(match.prompt, other.tokens);
        const size_t held = sequences_.length(other.sequence);
        if (other.request.cache_scope == job.request.cache_scope && common > held &&
            common >= match.length + worthwhile_tokens) {
            if (saves_within_prompts()) {
                other.save_at.insert(common);
            }
            return true;
        }
    }
    return false;
}

// A template may write an earlier turn otherwise than it was prompted or answered, so the next
// prompt of a conversation is only sure to share the whole turns. The first is the system's.
std::set<size_t> Scheduler::lengths_to_save(const PrefixMatch &match) const {
    if (!saves_within_prompts()) {
        return {};
    }
    const std::span prompt = match.prompt;
    const auto through_last_turn =
        prompt.rend() - std::ranges::find_if(prompt.rbegin(), prompt.rend(), ends_turn_);
    const auto through_first_turn = std::ranges::find_if(prompt, ends_turn_) - prompt.begin() + 1;

    std::set lengths = {prompt.size(), static_cast<size_t>(through_last_turn)};
    for (const size_t shared : {static_cast<size_t>(through_first_turn), match.common}) {
        if (shared >= match.length + worthwhile_tokens && shared < prompt.size()) {
            lengths.insert(shared);
        }
    }
    return lengths;
}

bool Scheduler::make_room(std::span<const Growth> growths) {
    while (!sequences_.has_room(growths)) {
        if (!prefixes_.shrink()) {
            return false;
        }
    }
    return true;
}

// ---- Steps ----

void Scheduler::plain_step(bool may_run_ahead) {
    while (in_flight_.size() < engine_.stage_count() && submit()) {
    }
    if (in_flight_.empty()) {
        return;
    }
    if (may_run_ahead && engine_.stage_count() == 1 && can_run_ahead()) {
        submit();
    }
    collect();
}

// Parallel to the running jobs. Each gets a token, and the rest of the batch goes to the oldest.
// With several stages the answers take turns in as many groups, so that every stage has work.
std::vector<Growth> Scheduler::plan_step() const {
    std::vector<Growth> growths;
    size_t answers_left = (running_.size() + engine_.stage_count() - 1) / engine_.stage_count();
    size_t spare = engine_.batch() - running_.size();
    for (const Job &job : running_) {
        size_t count = 0;
        if (const size_t unfed = unfed_count(job); unfed == 0) {
            count = engine_.can_run_ahead() && job.tokens.size() + 1 < job.last_length
                        ? 1
                        : 0; // a guess
        } else if (unfed == 1) {
            count = std::min<size_t>(answers_left, 1);
            answers_left -= count;
        } else {
            const size_t held = sequences_.length(job.sequence);
            const auto save = job.save_at.upper_bound(held);
            count = std::min(save == job.save_at.end() ? unfed : *save - held, 1 + spare);
            spare -= count - 1;
        }
        growths.push_back({job.sequence, count});
    }
    return growths;
}

// Returns whether there was anything to compute.
bool Scheduler::submit() {
    admit();
    std::vector<Growth> growths = plan_step();
    while (!make_room(growths) && running_.size() > 1) {
        suspend(running_.back());
        waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
        growths.pop_back();
        ++totals_.preemptions;
    }

    std::vector<Feed> feeds;
    std::vector<int32_t> guesses;
    guesses.reserve(running_.size()); // feeds point into it
    Rows rows;
    Logits logits = Logits::best_only;
    for (auto growth = growths.begin(); Job & job : running_) {
        const size_t count = growth++->tokens;
        if (count == 0) {
            continue;
        }
        const size_t unfed = unfed_count(job);
        const std::span<const int32_t> tokens =
            unfed != 0 ? std::span(job.tokens).last(unfed).first(count)
                       : std::span(&guesses.emplace_back(BP_PREVIOUS_CHOICE(awaited_row(job))), 1);
        feeds.push_back({job.sequence, tokens, count >= unfed ? 1U : 0U});
        totals_.computed_tokens += count;
        if (count >= unfed) {
            rows.push_back(&job);
            if (needs_all_logits(job)) {
                logits = Logits::all;
            }
        }
    }
    if (feeds.empty()) {
        return false;
    }
    engine_.submit(feeds, logits);
    in_flight_.push_back(std::move(rows));
    ++totals_.steps;

    for (Job &job : running_) {
        if (job.save_at.erase(sequences_.length(job.sequence)) != 0) {
            prefixes_.save(job.sequence, job.request.cache_scope, job.tokens);
        }
    }
    return true;
}

void Scheduler::collect() {
    const Rows rows = std::move(in_flight_.front());
    in_flight_.pop_front();
    const std::vector<Prediction> predictions = engine_.wait_unchecked();
    for (size_t row = 0; row < rows.size(); ++row) {
        if (rows[row]) {
            deliver(*rows[row], predictions[row]);
        }
    }
}

// `drafted` is what the sequence holds in the place of the token. Returns whether the job goes on
// with that one.
bool Scheduler::deliver(Job &job, const Prediction &prediction, std::optional<int32_t> drafted) {
    try {
        prediction.check();
        const int32_t token = job.sampler.choose(prediction, job.tokens);
        // A step that runs ahead has taken the best for granted.
        if (token != drafted.value_or(prediction.best())) {
            forget_rows(job);
            sequences_.truncate(job.sequence, job.tokens.size());
        }
        append(job, token);
        if (!job.request.on_token(token, prediction)) {
            job.outcome.reason = StopReason::asked;
        } else if (job.tokens.size() < job.last_length) {
            return token == drafted;
        }
        if (drafted) { // the cache keeps what it would have without drafts
            sequences_.truncate(job.sequence, job.tokens.size() - 1);
        }
    } catch (...) {
        job.outcome.error = std::current_exception();
        sequences_.truncate(job.sequence, 0);
    }
    suspend(job);
    end(job);
    return false;
}

// ---- Drafts ----

// Beside other answers, a step's spare room is better spent on tokens that are sure to count.
bool Scheduler::may_draft() const {
    return engine_.most_drafted() != 0 && running_.size() == 1 && waiting_.empty();
}

// Nothing that the prefix cache holds is given up for a draft.
uint32_t Scheduler::draft_length(const Job &job) const {
    const size_t position = job.tokens.size() - 1;
    auto most = static_cast<uint32_t>(
        std::min<size_t>(engine_.most_drafted(), job.last_length - job.tokens.size() - 1));
    while (most != 0 && !(sequences_.windows_stay(position, position + most) &&
                          sequences_.has_room(std::array{Growth{job.sequence, 1 + most}}))) {
        --most;
    }
    return accounts_.best_length(job.repetition.value_or(Repetition()).length, most);
}

// The sampler sees the same predictions in the same order as without a draft, whatever its options.
void Scheduler::drafting_step(Job &job, uint32_t length) {
    const std::vector<int32_t> tokens =
        draft_after(job.tokens, job.repetition.value_or(Repetition()), length);
    const Feed feed{job.sequence, tokens, 1 + length};
    engine_.submit({&feed, 1}, needs_all_logits(job) ? Logits::all : Logits::best_only);
    const std::vector<Prediction> predictions = engine_.wait_unchecked();
    ++totals_.steps;
    totals_.computed_tokens += tokens.size();
    totals_.drafted_tokens += length;
    job.outcome.drafted_tokens += length;

    for (uint32_t row = 0; row < length; ++row) {
        if (!deliver(job, predictions[row], tokens[row + 1])) {
            return;
        }
        ++totals_.accepted_tokens;
        ++job.outcome.accepted_tokens;
    }
    deliver(job, predictions.back());
}

void Scheduler::append(Job &job, int32_t token) {
    if (job.repetition && job.repetition->length != 0) {
        accounts_.add_outcome(job.repetition->length, token == job.tokens[job.repetition->next]);
    }
    job.tokens.push_back(token);
    ++totals_.generated_tokens;
    job.repetition = may_draft() ? std::optional(find_repetition(job.tokens)) : std::nullopt;
}

// ---- Stopping requests ----

// Leaves the job's pages to the prefix cache, where they are free for anyone who needs them.
void Scheduler::suspend(Job &job) {
    forget_rows(job);
    prefixes_.save(job.sequence, job.request.cache_scope, job.tokens);
    sequences_.truncate(job.sequence, 0);
}

void Scheduler::forget_rows(const Job &job) {
    for (Rows &rows : in_flight_) {
        std::ranges::replace(rows, &job, nullptr);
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

// ---- Questions ----

// Tokens that are known and not yet in the sequence. With none, the job awaits a prediction.
size_t Scheduler::unfed_count(const Job &job) const {
    return job.tokens.size() - sequences_.length(job.sequence);
}

bool Scheduler::needs_all_logits(const Job &job) const {
    return std::max(job.sampler.candidates_needed(), job.request.candidates) >
           engine_.ranked_count();
}

size_t Scheduler::awaited_row(const Job &job) const {
    const Rows &rows = in_flight_.back();
    return static_cast<size_t>(std::ranges::find(rows, &job) - rows.begin());
}

// Whether the next step can be queued before the one in flight has chosen its tokens. A recurrent
// state cannot take a wrong guess back.
bool Scheduler::can_run_ahead() const {
    return std::ranges::all_of(in_flight_.back(), [&](const Job *job) {
        return !job || (engine_.can_run_ahead() && job->sampler.is_greedy() &&
                        (job->request.sampling.banned.empty() || !sequences_.has_state()));
    });
}

bool Scheduler::saves_within_prompts() const {
    return ends_turn_ && (sequences_.has_state() || sequences_.has_window());
}

} // namespace backplane
