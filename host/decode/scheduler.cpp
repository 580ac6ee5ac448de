#include "scheduler.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include <fmt/format.h>

#include "adaptive_drafter.hpp"
#include "host_sampling.hpp"

namespace backplane {
namespace {

// This bounds the logits that a step copies for the scores of prompts. A row can take a megabyte.
constexpr size_t max_scored_logit_rows = 64;

} // namespace

Scheduler::Scheduler(Engine &engine, std::function<bool(int32_t token)> ends_turn, StepClock clock,
                     std::unique_ptr<Drafter> drafter)
    : engine_(engine), sequences_(engine.sequences()), ends_turn_(std::move(ends_turn)),
      clock_(std::move(clock)),
      drafter_(drafter ? std::move(drafter) : std::make_unique<AdaptiveDrafter>(engine, clock_)),
      prefixes_(sequences_),
      needs_checkpoints_(ends_turn_ && (sequences_.has_state() || sequences_.has_window())) {}

Scheduler::~Scheduler() {
    for (const Job &job : running_) {
        sequences_.truncate(job.sequence, 0);
    }
    sequences_.allow_new_pages(true);
}

Scheduler::Ticket Scheduler::add(GenerationRequest request) {
    engine_.check_prompt(request.prompt);
    std::list<Job> added(1);
    Job &job = added.back();
    job.conditions.adapter_scales =
        request.adapter_scales.empty() ? engine_.adapter_scales() : request.adapter_scales;
    if (job.conditions.adapter_scales.size() != engine_.adapter_scales().size()) {
        throw std::invalid_argument("a request needs one scale for each adapter");
    }

    // Other scales give other keys and values, so they make another scope.
    job.text.scope =
        fmt::format("{}:{}", fmt::join(job.conditions.adapter_scales, " "), request.cache_scope);
    for (const Span &span : std::exchange(request.prompt.spans, {})) {
        if (span.tile) {
            job.conditions.tiles.push_back({job.length(), *span.tile});
        }
        job.text.append(span);
    }
    const size_t length = job.length();
    const size_t room = engine_.context() + 1 - length; // the last token needs no place there
    job.ticket = next_ticket_;
    job.prompt_length = job.constrained_length = length;
    job.max_length = length + std::min(request.max_tokens, room);
    job.scored_length = request.on_prompt_token ? 1 : length;
    job.outcome.reason = request.max_tokens <= room ? StopReason::length : StopReason::context_full;
    job.sequence = sequences_.unused_number();
    job.request = std::move(request);
    jobs_[next_ticket_] = added.begin();
    waiting_.splice(waiting_.end(), added);
    return next_ticket_++;
}

void Scheduler::cancel(Ticket ticket) {
    if (const auto found = jobs_.find(ticket); found != jobs_.end()) {
        Job &job = *found->second;
        job.outcome.reason = StopReason::asked;
        end(job);
    }
}

Scheduler::Load Scheduler::load() const {
    Load load = totals_;
    load.running = running_.size();
    load.waiting = waiting_.size();
    return load;
}

// A step is sampled once it is the oldest, since only then are the tokens before it known. Where
// the device runs ahead, it computes that step's logits meanwhile.
void Scheduler::step() {
    try {
        const bool is_timed = may_draft();
        const auto start = is_timed ? clock_() : std::chrono::steady_clock::time_point();
        const size_t answers = running_.size();
        const uint64_t drafted_before = totals_.drafted_tokens;
        do {
            sample();
        } while (can_queue_step() && run(schedule()));
        if (!in_flight_.empty()) {
            deliver();
            sample();
        }
        if (is_timed) {
            drafter_->record_step(answers, totals_.drafted_tokens - drafted_before,
                                  seconds_between(start, clock_()));
        }
    } catch (const std::bad_alloc &) {
        shed_load();
    }
}

// ---- Schedule ----

// Each stage can have a step in flight, and a single stage may run one more step ahead. A draft can
// only follow a token that is known. A device that cannot sample goes on with its best token, and
// a recurrent state could not take that back if it were banned.
bool Scheduler::can_queue_step() {
    if (in_flight_.size() != 1 || engine_.stage_count() != 1) {
        return in_flight_.size() < engine_.stage_count();
    }
    const auto can_go_on = [&](const Row &row) {
        if (!row.job || row.kind == Row::Kind::prompt) {
            return true;
        }
        const GenerationRequest &request = row.job->request;
        const bool takes_best = request.sampling.takes_best() && !request.constraint &&
                                (request.sampling.banned.empty() || !sequences_.has_state());
        return (engine_.samples() || takes_best) && !row.drafted;
    };
    const auto awaits_tower = [&](const Job &job) { return lacks_tiles(job, engine_.batch()); };
    return engine_.can_run_ahead() && std::ranges::all_of(in_flight_[0].rows, can_go_on) &&
           std::ranges::none_of(running_, awaits_tower) && plan_drafts().empty();
}

// Returns how many tokens each running job adds in the next step, and finds the pages for them. A
// step runs one subgraph, so the subgraphs that have work take turns.
std::vector<Growth> Scheduler::schedule() {
    sequences_.allow_new_pages(engine_.can_touch_new_pages());
    admit();
    write_drafts();
    std::vector<Growth> growths;
    for (uint32_t turn = 0; turn < engine_.subgraph_count(); ++turn) {
        subgraph_ = (subgraph_ + 1) % engine_.subgraph_count();
        growths = share_batch();
        if (std::ranges::any_of(growths, [](const Growth &growth) { return growth.tokens != 0; })) {
            break;
        }
    }
    // An eviction may also spare a job the copy of a page that it shared, so the need is counted
    // again.
    while (!prefixes_.make_room(sequences_.pages_needed(growths)) &&
           !sequences_.has_room(growths)) {
        Job &youngest = running_.back();
        if (running_.size() > 1) {
            requeue(youngest);
            ++totals_.preemptions;
        } else { // One text always fits, unless its memory was lent.
            youngest.outcome.error = std::make_exception_ptr(std::runtime_error(
                "the text has outgrown the memory that this runtime's models share; free one of "
                "them, or shorten the text"));
            end(youngest);
        }
        growths.pop_back();
    }
    return growths;
}

// Each answer of the subgraph gets a token, and prompts get the rest of the batch. With several
// stages the answers take turns in as many groups, so that every stage has work. Where there are
// jobs of several subgraphs, those are the groups.
std::vector<Growth> Scheduler::share_batch() {
    const auto takes_part = [&](const Job &job) { return job.text.subgraph == subgraph_; };
    const size_t groups = std::ranges::all_of(running_, takes_part) ? engine_.stage_count() : 1;
    size_t answers_left = (running_.size() + groups - 1) / groups;
    size_t answer_tokens = 0;
    std::vector<std::pair<const Job *, Growth *>> prompts;
    std::vector<Growth> growths;
    growths.reserve(running_.size()); // so that the prompts can point into it
    for (const Job &job : running_) {
        Growth &growth = growths.emplace_back(Growth{job.sequence, 0});
        if (!takes_part(job)) {
            continue;
        }
        if (const size_t pending = pending_count(job); pending == 0) {
            growth.tokens = engine_.can_run_ahead() && room_ahead(job) != 0 ? 1 : 0;
        } else if (pending > 1) {
            prompts.emplace_back(&job, &growth);
        } else if (answers_left != 0) {
            growth.tokens = 1 + job.draft.size();
            --answers_left;
        }
        answer_tokens += growth.tokens;
    }
    if (!prompts.empty()) {
        share_among_prompts(prompts, answer_tokens);
    }
    return growths;
}

// The oldest prompt is sure of half of the tokens, and the rest goes to the shortest first. The
// step is kept brief if an answer waits for it, or could begin after it.
void Scheduler::share_among_prompts(std::span<std::pair<const Job *, Growth *>> prompts,
                                    size_t answer_tokens) const {
    const auto [oldest, oldest_growth] = prompts.front();
    std::ranges::stable_sort(prompts, {},
                             [&](const auto &prompt) { return pending_count(*prompt.first); });
    size_t tokens_left = engine_.batch() - answer_tokens;
    size_t room = tokens_left;
    const size_t brief = budget_.prompt_tokens(answer_tokens, tokens_left);
    if (running_.size() > prompts.size() ||
        (prompts.size() > 1 && pending_count(*prompts.front().first) <= brief)) {
        tokens_left = brief;
    }

    // A prompt that is scored needs a row for each token, and every job is sure of one row.
    size_t rows_left = engine_.max_predictions() - answer_tokens - prompts.size();
    const auto give = [&](const Job &job, Growth &growth, size_t limit) {
        const size_t held = sequences_.length(job.sequence);
        const auto checkpoint = job.checkpoints.upper_bound(held);
        const size_t end = checkpoint == job.checkpoints.end() ? job.length() : *checkpoint;
        size_t count = std::min(end - std::min(end, held + growth.tokens), limit);
        if (job.is_scoring() && count != 0) {
            if (logits_for(job, 1) == Logits::all) {
                rows_left = std::min(rows_left, max_scored_logit_rows);
            }
            const size_t own_row = growth.tokens == 0 ? 1 : 0;
            count = std::min(count, own_row + rows_left);
            rows_left -= count - own_row;
        }
        if (const size_t start = held + growth.tokens; count != 0) {
            count = end_beside_tiles(job, start, start + count, room) - start;
        }
        growth.tokens += count;
        tokens_left -= std::min(count, tokens_left);
        room -= count;
    };
    give(*oldest, *oldest_growth, (tokens_left + 1) / 2);
    for (const auto &[job, growth] : prompts) {
        give(*job, *growth, tokens_left);
    }
}

// ---- Images ----

// Where the tokens of a tile see each other, a share that would end within one takes all of it,
// even beyond its due, or stops before it if the step lacks the room.
size_t Scheduler::end_beside_tiles(const Job &job, size_t start, size_t end, size_t room) const {
    for (const PlacedTile &placed : job.conditions.tiles) {
        if (engine_.needs_whole_tiles() && placed.position < end && end < placed.end()) {
            return placed.end() - start <= room ? placed.end() : std::max(start, placed.position);
        }
    }
    return end;
}

// Returns whether the job's next `count` tokens reach a tile that is not encoded yet.
bool Scheduler::lacks_tiles(const Job &job, size_t count) const {
    return std::ranges::any_of(job.conditions.tiles, [&](const PlacedTile &placed) {
        return !placed.rows && placed.overlaps(sequences_.length(job.sequence), count);
    });
}

// Gives rows to the tiles that those tokens reach, and takes them from the others. So a tile that
// the prefix cache holds is never encoded. Returns false if the job has failed instead.
bool Scheduler::encode_tiles(Job &job, size_t count) {
    try {
        for (PlacedTile &placed : job.conditions.tiles) {
            if (!placed.overlaps(sequences_.length(job.sequence), count)) {
                placed.rows.reset();
            } else if (!placed.rows) {
                placed.rows = engine_.tower()->encode(placed.tile);
            }
        }
        return true;
    } catch (...) {
        fail(job, std::current_exception());
        return false;
    }
}

// ---- Run ----

// Starts the step. Returns false if it has nothing to compute, or must be scheduled again.
bool Scheduler::run(std::span<const Growth> growths) {
    struct Share {
        Job *job;
        size_t count;
        Logits logits;
    };
    std::vector<Share> shares;
    shares.reserve(growths.size());
    for (auto growth = growths.begin(); Job & job : running_) {
        if (const size_t count = growth++->tokens; count != 0) {
            shares.push_back({&job, count, logits_for(job, count)});
        }
    }
    if (shares.empty()) {
        return false;
    }
    const auto begun = clock_();
    for (const Share &share : shares) {
        if ((!in_flight_.empty() && lacks_tiles(*share.job, share.count)) ||
            !encode_tiles(*share.job, share.count)) {
            return false;
        }
    }
    if (!std::ranges::is_sorted(shares, std::greater(), &Share::logits)) {
        std::ranges::stable_sort(shares, std::greater(), &Share::logits);
    }

    std::vector<int32_t> tokens;
    tokens.reserve(engine_.batch()); // so that the feeds can point into it
    std::vector<Feed> feeds;
    feeds.reserve(shares.size());
    Step &step = in_flight_.emplace_back(Step{.begun = begun});
    try {
        for (const auto &[job, count, logits] : shares) {
            feeds.emplace_back(write_feed(*job, count, tokens, step)).logits = logits;
        }
        const auto is_choice = [](int32_t token) { return token < 0; };
        if (std::ranges::any_of(tokens, is_choice) && !engine_.can_follow(feeds, subgraph_)) {
            in_flight_.pop_back();
            return false;
        }
        engine_.start(feeds, subgraph_);
    } catch (...) {
        in_flight_.pop_back();
        throw;
    }
    totals_.computed_tokens += tokens.size();
    ++totals_.steps;

    for (uint32_t index = 0; const Row &row : step.rows) {
        row.job->last_row = index++;
        if (row.drafted) {
            ++totals_.drafted_tokens;
            ++row.job->outcome.drafted_tokens;
        }
    }
    for (const Share &share : shares) {
        Job &job = *share.job;
        if (!job.checkpoints.empty() &&
            job.checkpoints.erase(sequences_.length(job.sequence)) != 0) {
            prefixes_.save(job.sequence, job.text);
        }
    }
    count_held_tokens();
    return true;
}

// Appends the job's next `count` tokens to `tokens`, and their predictions to the step.
Feed Scheduler::write_feed(Job &job, size_t count, std::vector<int32_t> &tokens, Step &step) {
    const size_t first_row = step.rows.size();
    const size_t held = sequences_.length(job.sequence);
    const size_t pending = job.length() - held;
    const auto known = std::span(job.text.tokens).subspan(held, std::min(count, pending));
    tokens.insert(tokens.end(), known.begin(), known.end());
    (pending > 1 ? step.prompt_tokens : step.answer_tokens) += count;

    for (size_t position = held + 1;
         job.is_scoring() && position <= held + count && position < job.prompt_length; ++position) {
        step.rows.push_back({&job, Row::Kind::prompt, position});
    }
    if (count >= pending) {
        step.rows.push_back({&job, Row::Kind::answer});
    }
    if (pending == 0) {
        tokens.push_back(BP_PREVIOUS_CHOICE(job.last_row));
    } else if (count > pending) {
        for (const int32_t token : job.draft) {
            tokens.push_back(token);
            step.rows.back().drafted = token;
            step.rows.push_back({&job, Row::Kind::after_draft});
        }
    }
    return {.sequence = job.sequence,
            .tokens = std::span(tokens).last(count),
            .predictions = static_cast<uint32_t>(step.rows.size() - first_row),
            .conditions = &job.conditions,
            .has_draft = pending == 1 && count > 1,
            .wants_hidden = running_.size() <= max_drafted_answers,
            .next_token = pending > 1
                              ? std::optional(count < pending ? job.text.tokens[held + count] : 0)
                              : std::nullopt};
}

// Returns how much the host must see of the job's rows in a step with `count` of its tokens.
Logits Scheduler::logits_for(const Job &job, size_t count) const {
    const GenerationRequest &request = job.request;
    const bool has_draft = count > 1 && count > pending_count(job);
    size_t needed = request.candidates;
    if (!engine_.samples() || (has_draft && !samples_drafts_on_device(job))) {
        needed = request.constraint || job.is_scoring()
                     ? SIZE_MAX
                     : std::max(needed, request.sampling.candidates_needed());
    }
    if (needed > engine_.ranked_count()) {
        return Logits::all;
    }
    return needed != 0 ? Logits::ranked : Logits::best_only;
}

// ---- Deliver ----

// The step stays in flight meanwhile, so that a rejected draft can forget its later rows.
void Scheduler::deliver() {
    const std::vector<Prediction> predictions = engine_.wait_unchecked();
    const Step &step = in_flight_.front();
    const auto now = clock_();
    budget_.record(step.answer_tokens, step.prompt_tokens,
                   seconds_between(std::max(step.begun, std::exchange(last_delivery_, now)), now));
    for (size_t index = 0; index < predictions.size(); ++index) {
        if (const Row row = step.rows[index]; row.job) {
            deliver_row(row, predictions[index]);
        }
    }
    in_flight_.pop_front();
    count_held_tokens();
}

void Scheduler::deliver_row(const Row &row, const Prediction &prediction) {
    Job &job = *row.job;
    try {
        prediction.check();
        if (row.kind == Row::Kind::prompt) {
            if (row.position == job.scored_length) { // a preempted job may have seen it before
                job.request.on_prompt_token(job.text.tokens[job.scored_length++], prediction);
            }
        } else if (job.length() == job.max_length || !add_token(job, row, prediction)) {
            end(job);
        } else if (engine_.subgraph_for(job.length()) != job.text.subgraph) {
            requeue(job); // to compute its whole text again, as a long one
        }
    } catch (...) {
        fail(job, std::current_exception());
    }
}

// Returns whether the answer goes on. Its sampler and its constraint see the same predictions and
// tokens in the same order as they would without drafts.
bool Scheduler::add_token(Job &job, const Row &row, const Prediction &prediction) {
    const bool follows_draft = row.kind == Row::Kind::after_draft;
    const bool is_sampled = follows_draft ? samples_drafts_on_device(job) : engine_.samples();
    if (follows_draft && !is_sampled) {
        prepare_sampling(job);
    }
    const Sampled sampled =
        is_sampled ? prediction.sampled() : sample_on_host(job.sampling, prediction);
    const int32_t token = sampled.token;

    // Without a draft, a step that runs ahead has gone on with the device's choice.
    if (row.drafted ? token != row.drafted : !engine_.samples() && token != prediction.best()) {
        forget_rows(job);
        sequences_.truncate(job.sequence, job.length());
    } else if (follows_draft && !row.drafted) { // which frees the history of a state
        sequences_.truncate(job.sequence, job.length());
    }
    if (!prediction.hidden().empty()) {
        drafter_->record_hidden(job.ticket, job.length() - 1, prediction.hidden());
    }
    job.sampler->accept(sampled, job.text.tokens);
    job.text.tokens.push_back(token);
    ++totals_.generated_tokens;
    if (!job.request.on_token(token, prediction)) {
        job.outcome.reason = StopReason::asked;
    } else if (job.length() < job.max_length) {
        if (token == row.drafted) {
            ++totals_.accepted_tokens;
            ++job.outcome.accepted_tokens;
        }
        return true;
    }
    if (row.drafted) { // the cache keeps what it would have without drafts
        sequences_.truncate(job.sequence, job.length() - 1);
    }
    return false;
}

// ---- Drafts ----

// Where a prompt waits, a step's spare room is better spent on its tokens, which are sure to count.
bool Scheduler::may_draft() const {
    const auto is_answering = [&](const Job &job) {
        return job.length() > job.prompt_length && pending_count(job) <= 1 &&
               job.text.subgraph == running_.front().text.subgraph;
    };
    return !running_.empty() && waiting_.empty() &&
           engine_.max_draft_length(running_.size()) != 0 &&
           std::ranges::all_of(running_, is_answering);
}

// Returns an empty draft for each running job, or none if the drafter expects no gain. A draft
// evicts nothing from the prefix cache, and frees no page of a window that it may need again.
std::vector<Draft> Scheduler::plan_drafts() {
    if (!may_draft()) {
        return {};
    }
    std::vector<Draft> drafts;
    std::vector<Growth> growths;
    for (const Job &job : running_) {
        const size_t position = job.length() - 1;
        size_t &tokens = growths.emplace_back(Growth{job.sequence, 1, true}).tokens;
        tokens += std::min<size_t>(engine_.max_draft_length(running_.size()), room_ahead(job));
        while (tokens > 1 && !sequences_.windows_stay(position, position + tokens - 1)) {
            --tokens;
        }
    }
    const auto longest = [&] { return std::ranges::max_element(growths, {}, &Growth::tokens); };
    while (longest()->tokens > 1 && !sequences_.has_room(growths)) {
        --longest()->tokens;
    }
    for (auto growth = growths.begin(); const Job &job : running_) {
        drafts.push_back(
            {job.ticket, job.text, static_cast<uint32_t>(growth++->tokens - 1), {}, job.sequence});
    }
    return drafter_->plan(drafts) ? std::move(drafts) : std::vector<Draft>();
}

void Scheduler::write_drafts() {
    std::vector<Draft> drafts = in_flight_.empty() ? plan_drafts() : std::vector<Draft>();
    if (!drafts.empty()) {
        drafter_->write(drafts);
    }
    for (auto draft = drafts.begin(); Job & job : running_) {
        job.draft = drafts.empty() ? std::vector<int32_t>() : std::move(draft++->tokens);
    }
}

// ---- Stopping requests ----

// Makes a running job the next to start.
void Scheduler::requeue(Job &job) {
    suspend(job);
    waiting_.splice(waiting_.begin(), running_, jobs_.at(job.ticket));
    job.is_running = false;
}

// Leaves the job's pages to the prefix cache, where they are free for anyone who needs them.
void Scheduler::suspend(Job &job) {
    forget_rows(job);
    totals_.held_tokens -= std::min<size_t>(totals_.held_tokens, sequences_.length(job.sequence));
    sequences_.truncate(job.sequence, job.length()); // without a draft that is still in flight
    drafter_->forget(job.ticket, job.text);
    prefixes_.remove_running(job.sequence);
    prefixes_.save(job.sequence, job.text);
    sequences_.truncate(job.sequence, 0);
}

// Ends the job, and keeps nothing of it.
void Scheduler::fail(Job &job, std::exception_ptr error) {
    job.outcome.error = std::move(error);
    sequences_.truncate(job.sequence, 0);
    end(job);
}

// Answers a failed allocation that belongs to a step as a whole. The youngest of the jobs that need
// the most of each row pays for it.
void Scheduler::shed_load() {
    const auto need = [&](const Job &job) { return logits_for(job, 1); };
    if (!running_.empty()) {
        fail(*std::ranges::max_element(running_.rbegin(), running_.rend(), {}, need),
             std::current_exception());
    } else if (!waiting_.empty()) {
        fail(waiting_.front(), std::current_exception());
    }
}

void Scheduler::forget_rows(const Job &job) {
    for (Step &step : in_flight_) {
        for (Row &row : step.rows) {
            if (row.job == &job) {
                row.job = nullptr;
            }
        }
    }
}

void Scheduler::end(Job &job) {
    suspend(job);
    std::list<Job> ended;
    ended.splice(ended.end(), job.is_running ? running_ : waiting_,
                 jobs_.extract(job.ticket).mapped());
    if (running_.empty()) {
        totals_.held_tokens = 0;
    }
    if (job.request.on_end) {
        job.request.on_end(job.outcome);
    }
}

// ---- Lengths ----

// Returns how many of the job's tokens its sequence lacks. With none, it awaits a prediction.
size_t Scheduler::pending_count(const Job &job) const {
    return job.length() - sequences_.length(job.sequence);
}

// Returns how many tokens a step may add beyond those that are known. The last token of an answer
// needs no step, and a short text may not outgrow its subgraph.
size_t Scheduler::room_ahead(const Job &job) const {
    const size_t end = std::min<size_t>(job.max_length - 1, engine_.max_length(job.text.subgraph));
    return end - std::min(end, job.length());
}

void Scheduler::count_held_tokens() {
    totals_.held_tokens = 0;
    for (const Job &job : running_) {
        totals_.held_tokens += sequences_.length(job.sequence);
    }
}

} // namespace backplane
